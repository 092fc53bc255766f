from keepwarm.cli import main

main(prog_name="keepwarm")
