import json

from click.testing import CliRunner

from keepwarm.cli import main

KNOWN = ("--platform", "anthropic")


def doctor(emulator, *arguments, path="", **options):
    with emulator.serve() as url:
        return CliRunner().invoke(main, ["doctor", "--upstream", url + path, *arguments], **options)


def report(emulator, *arguments, **options):
    result = doctor(emulator, "--yes", "--json", *arguments, **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def results(data, form, placeholder):
    return {t["step"]: t["result"] for t in data["trials"] if (t["form"], t["placeholder"]) == (form, placeholder)}


def with_result(data, result):
    return {each["code"] for each in data["assumptions"] if each["result"] == result}
