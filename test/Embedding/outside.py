"""What the tests that use kvq from outside its checkout share."""

import shutil
import subprocess

from kvq.paths import ROOT
from kvq_testing import assert_succeeded


def run(*command, **options):
    """The standard output of a command that must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert_succeeded(result)
    return result.stdout


def copy_checkout(folder):
    """What a clone would hold if everything were committed."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, names.split("\0")):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    return folder
