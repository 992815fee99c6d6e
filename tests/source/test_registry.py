"""Whose code a file is."""

import os
import subprocess
import sys
import sysconfig

from inplace_magic.source.registry import distribution_of, is_installed
from tests.support import ROOT


def test_a_package_installed_into_any_folder_is_not_the_users(tmp_path):
    (tmp_path / "nets-1.2.dist-info").mkdir()
    (tmp_path / "nets-1.2.dist-info" / "METADATA").write_text("Name: nets\nVersion: 1.2\n")
    (tmp_path / "nets-1.2.dist-info" / "RECORD").write_text('"nets/a,b.py",,\nnets/layers.py,,\n')
    names = ["nets/layers.py", "nets/a,b.py", "nets/mine.py", "train.py"]
    assert [is_installed(str(tmp_path / name)) for name in names] == [True, True, False, False]
    assert distribution_of(str(tmp_path / names[0])).version == "1.2"


def test_a_launcher_is_not_the_users_but_a_script_beside_it_is():
    folder = sysconfig.get_path("scripts")
    assert is_installed(os.path.join(folder, "pytest"))
    assert not is_installed(os.path.join(folder, "train.py"))


def test_our_own_code_is_known_through_a_relative_path_entry():
    program = (
        "import sys; sys.path.insert(0, './src')\n"
        "from inplace_magic.source.files import encoding_of\n"
        "from inplace_magic.source.registry import is_installed\n"
        "assert is_installed(encoding_of.__code__.co_filename)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
