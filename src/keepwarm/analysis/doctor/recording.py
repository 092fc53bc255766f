"""A run as a file that can be shared. Each line is JSON: first a heading, and then one exchange to a line.

It holds no header and no address. Of a reply it keeps only the fields that are listed here, and no signature, since
one can name the organization that it was made for.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Struct, structs

from keepwarm.analysis.doctor.trials import FIRST, TrialResult, message
from keepwarm.api.profiles import Profiles
from keepwarm.api.prompt import Json
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Settings, load_profiles
from keepwarm.text import printable, shorten
from keepwarm.version import __version__

_HIDDEN = "[hidden]"
_LARGEST_BYTES = 16 * 2**20
_IDENTIFIERS = re.compile(
    "|".join(
        [
            r"\barn:[\w:/.@+=-]+",
            r"\bprojects?[/ ]['\"`]?[\w:.-]*[\d-][\w:.-]*",  # Google's, which the address may not name
            r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",  # an organization, or an Azure subscription
            r"\d{9,}",  # an AWS account, or the number of a Google project
            r"\b(?:req|msg|org|user|wrkspc|apikey|acct)[_-](?=[a-z_-]*(?-i:[0-9A-Z]))[\w-]{6,}",
            r"\bsk-[\w-]+",
            r"\b[\w.+-]{1,64}@[\w-]+\.[\w.-]+",
        ]
    ),
    re.IGNORECASE,
)


class Heading(Struct):
    keepwarm_doctor: Literal[1]  # the format of the file
    version: str
    model: str
    platform: str


class Recording(NamedTuple):
    heading: Heading
    results: list[TrialResult]


def recorded(
    results: Iterable[TrialResult], path: Path, settings: Settings, model: str, without_secrets: Callable[[str], str]
) -> Iterator[TrialResult]:
    """Writes each result as it passes, so a run that fails keeps what was paid for. It opens the file before any."""
    shipped = load_profiles()
    public_model = _public_model(model, settings, shipped)
    platform = settings.platform_name if settings.platform_name in shipped.platforms else "anthropic"
    own_names = _own_names(settings.upstream, *([model] if model != public_model else []))

    def hide(words: str) -> str:
        plain = without_secrets(unquote(without_secrets(words)))  # An error may quote the address, which is escaped.
        return own_names.sub(_HIDDEN, _IDENTIFIERS.sub(_HIDDEN, plain))

    try:
        with path.open("wb") as file:
            file.write(msgspec.json.encode(Heading(1, __version__, public_model, platform)) + b"\n")
            for result in results:
                file.write(msgspec.json.encode(_shareable(result, hide)) + b"\n")
                file.flush()
                yield result
    except OSError as error:
        raise KeepwarmError(f"Cannot write {path}: {error.strerror}.") from error


def read_recording(path: Path) -> Recording:
    number = 1
    try:
        with path.open("rb") as file:
            source = file.read(_LARGEST_BYTES + 1)
        if len(source) > _LARGEST_BYTES:
            raise ValueError("the file is larger than any recording")
        first, *lines = source.decode("utf-8-sig").split("\n")
        heading, results = msgspec.json.decode(first, type=Heading), list[TrialResult]()
        for line in lines:
            number += 1
            if line.strip():
                results.append(msgspec.json.decode(line, type=TrialResult))
                _check_its_place(results)
    except OSError as error:
        raise KeepwarmError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        cause = shorten(printable(str(error)), 200)
        raise KeepwarmError(
            f"{path} is not a recording of `keepwarm doctor --record`. Line {number}: {cause}"
        ) from error
    if not results:
        raise KeepwarmError(f"{path} holds no exchange. The run that wrote it ended before its first answer.")
    return Recording(heading, results)


def _check_its_place(results: list[TrialResult]) -> None:
    """Most trials are judged against the first request of their conversation."""
    trial = results[-1].trial
    needs_a_first = trial.echoes or trial.form not in ("markers", "after a question", "after tool results", "one hour")
    openings = [each.trial for each in results if each.trial.step == FIRST and not each.trial.echoes]
    if needs_a_first and trial.conversation not in {opening.conversation for opening in openings}:
        raise ValueError("the first request of its conversation is missing")
    messages = trial.body.get("messages")
    if not isinstance(messages, list) or len(messages) < (2 if trial.echoes else 1):
        raise ValueError("its request lacks its messages")


def _public_model(model: str, settings: Settings, shipped: Profiles) -> str:
    """The name of a deployment, or an ARN, belongs to the account."""
    for name in (model, settings.models.get(model, {}).get("like", "")):
        if (profile := shipped.get(name)).known:
            return profile.model_id
    return model if re.fullmatch(r"claude-[a-z]+(?:-\d{1,8})+", model) else "unknown"


def _own_names(upstream: str, *others: str) -> re.Pattern[str]:
    """A host can name a Foundry resource, and a path a Vertex project."""
    url = urlsplit(upstream)
    host = url.hostname or ""
    resource = [host.partition(".")[0]] if host.endswith(".azure.com") else []
    names = [host, *resource, *re.findall(r"/projects/([^/]+)", url.path), *others]
    return re.compile("|".join(re.escape(name) for name in names if name), re.IGNORECASE)


def _shareable(result: TrialResult, hide: Callable[[str], str]) -> TrialResult:
    trial, answer = result.trial, result.answer
    if trial.echoes:
        question, echoed, *later = trial.body["messages"]
        reply = message("assistant", *_shareable_blocks(echoed["content"], hide))
        trial = structs.replace(trial, body=trial.body | {"messages": [question, reply, *later]})
    content, refusal = _shareable_blocks(answer.content, hide), answer.refusal and hide(answer.refusal)
    return TrialResult(trial, structs.replace(answer, content=content, refusal=refusal), result.verdict)


def _shareable_blocks(blocks: list[Json], hide: Callable[[str], str]) -> list[Json]:
    return [
        {"type": block["type"]} | {key: hide(str(block[key])) for key in ("text", "thinking", "name") if key in block}
        for block in blocks
    ]
