import re
from pathlib import Path

MANUAL = Path(__file__).parents[3] / "docs/commands.md"


async def test_the_documented_examples_print_the_documented_output(cli_harness):
    blocks = "".join(re.findall(r"```console\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    examples = [example.split("\n", 1) for example in re.split(r"^\$ ", blocks, flags=re.MULTILINE)[1:]]
    cli_harness.server.add_nodes(2, cores=4)
    cli_harness.server.submit(nodes="1:ppn=4", walltime="2h", hosts="n1:ppn=4", started=0)
    await cli_harness.start_daemon(policy="urgency")
    assert len(examples) > 10
    for index, (command_line, expected) in enumerate(examples):
        pattern = ".*".join(map(re.escape, re.split(r"\.\.\.\n?", expected)))
        output = await cli_harness.run_command(command_line.removeprefix("schedd "))
        assert re.fullmatch(pattern, output, re.DOTALL), f"$ {command_line}\n{output}"
        if not index:
            cli_harness.server.submit_jobs(3, nodes="1:ppn=4", walltime="12h")
            await cli_harness.harness.advance_time(60)
        await cli_harness.harness.run_iteration()
