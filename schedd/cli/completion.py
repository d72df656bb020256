"""`schedd completion`."""

from importlib.metadata import distribution

import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def print_completion(shell: str) -> None:
    """Print shell completion for schedd, showq and the other commands.

    \b
    schedd completion bash > /etc/bash_completion.d/schedd
    schedd completion zsh >> ~/.zshrc
    schedd completion fish > ~/.config/fish/conf.d/schedd.fish
    """
    completion = get_completion_class(shell)
    assert completion is not None
    for script in distribution("schedd").entry_points.select(group="console_scripts"):
        click.echo(completion(script.load(), {}, script.name, f"_{script.name.upper()}_COMPLETE").source())
