"""What the light distribution says of the parts that it lacks.

It has a module in the place of each. Where the full package is installed too, Python prefers its folders to those.
"""

import sys


class FullPackageNeeded(ModuleNotFoundError):
    def __init__(self, subject: str) -> None:
        super().__init__(
            f"{subject} needs the full package tensorops, and only tensorops-client is installed; "
            "run `pip uninstall tensorops-client`, and then `pip install .` in a checkout of tensorops"
        )


def main() -> int:
    """The command `tensorops`. Its script replaces that of a full package which was installed first."""
    try:
        from tensorops.service import cli
    except FullPackageNeeded:
        sys.exit(str(FullPackageNeeded("the command tensorops")))
    return cli.main()
