"""The cache never serves old or damaged code, and a bad cache folder costs only time."""

import os
import shutil
import stat

import pytest

from tests.support.build_project import KERNEL, Project, obey_file_modes

AUDITED = """
events = []
def audit(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event.startswith(("subprocess", "socket", "os.mkdir", "os.utime", "fcntl")):
        events.append(event)
sys.addaudithook(audit)
print(answer(), events, sorted({"filelock", "ninja", "subprocess", "torch"} & set(sys.modules)))
"""


def set_modes(folder, mode):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(mode)


def test_a_first_build_is_one_line_and_a_warm_load_only_reads(project):
    out, err = project.run()
    assert out == "1"
    assert err.startswith("kernel-loader: compiling tiny_cpu")
    assert len(err.splitlines()) == 1

    assert project.run(AUDITED, PYTHONDONTWRITEBYTECODE=1) == ("1 [] []", "")


def test_a_warm_load_needs_no_compiler_and_no_path(project):
    project.run()

    assert project.run(PATH="") == ("1", "")
    assert project.run(CXX="/no/such/compiler") == ("1", "")
    assert project.run(KERNEL_LOADER_JIT=0) == ("1", "")


@pytest.mark.parametrize("size", [0, 100, 4096, 8000])
def test_a_truncated_library_is_rebuilt(project, size):
    project.run()
    (library,) = project.libraries()
    os.truncate(library, size)

    assert project.run()[0] == "1"
    assert project.run() == ("1", "")


def test_another_kernels_library_is_never_opened(project):
    project.run()
    (first,) = project.libraries()
    project.set_value(2)
    project.run()
    (second,) = set(project.libraries()) - {first}
    shutil.copy(first, second)

    assert project.run()[0] == "2"


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "headers": 3}'])
def test_a_damaged_record_is_replaced(project, text):
    project.run()
    (record,) = project.cache.rglob("*.json")
    record.write_text(text)

    assert project.run()[0] == "1"
    assert project.run() == ("1", "")


def test_rebuilding_does_not_disturb_a_process_that_uses_the_library(project):
    code = """
import glob
library = Tiny().build_jit()
for record in glob.glob("cache/*/*/*.json"): os.unlink(record)
os.environ["CXX"] = "./cxx"
print(answer(), library.answer())
"""
    project.compiler()
    assert project.run(code)[0] == "1 1"
    assert project.compilations() == 1


@pytest.mark.parametrize("include", ['"value.h"', "<value.h>", "HEADER"])
def test_a_changed_header_gives_new_code_in_this_process_and_the_next(project, include):
    text = KERNEL.replace('#include "value.h"', f'#define HEADER "value.h"\n#include {include}')
    project.source.write_text(text)
    code = """
before = answer()
with open("include/value.h", "w") as header: header.write("#define VALUE 2\\n")
os.utime("include/value.h", (1e9, 1e9))
print(before, answer())
"""
    assert project.run(code)[0] == "1 2"

    project.set_value(3)
    assert project.run()[0] == "3"
    assert project.run() == ("3", "")


def test_a_header_that_only_a_flag_finds_is_watched_too(project):
    forced = project.root / "forced $#.h"
    for extra in (10, 20):
        forced.write_text(f"#define EXTRA {extra}\n")
        assert project.run(CXXFLAGS=f"-include '{forced}'")[0] == str(extra + 1)


def test_a_header_that_no_source_reaches_causes_no_rebuild(project):
    project.run()
    project.header.with_name("other.h").write_text("#error")

    assert project.run() == ("1", "")


def test_a_new_header_that_hides_the_old_one_is_noticed(project):
    project.run()
    project.source.with_name("value.h").write_text("#define VALUE 7\n")

    assert project.run()[0] == "7"


def test_alternating_flags_and_compilers_keep_their_builds(project):
    first, second = project.compiler(), project.compiler(flags="-DEXTRA=20", name="other")
    settings = {
        "1": {"CXX": first},
        "11": {"CXX": first, "CXXFLAGS": "-DEXTRA=10"},
        "21": {"CXX": second},
        "31": {"CXX": f"{first} -DEXTRA=30"},
    }
    for want, setting in [*settings.items()] * 2:
        assert project.run(**setting)[0] == want
    assert project.compilations() == 4


def test_another_compiler_behind_the_same_path_rebuilds(project):
    for extra in (10, 20):
        compiler = project.compiler(flags=f"-DEXTRA={extra}")
        os.utime(compiler, (1e9, 1e9))
        assert project.run(CXX=compiler)[0] == str(extra + 1)


def test_moved_sources_reuse_their_build(project, tmp_path):
    project.run()

    assert Project(tmp_path / "moved").run(KERNEL_LOADER_CACHE=project.cache) == ("1", "")


@pytest.mark.parametrize("name", ["a b é 漢 'q' \"d\"", "$HOME:x|y#z%", "new\nline\\,;&("])
def test_odd_paths(tmp_path, name):
    odd = Project(tmp_path / name)

    assert odd.run(CXX=odd.compiler())[0] == "1"
    assert odd.run(CXX=odd.compiler()) == ("1", "")


def test_a_read_only_cache_serves_what_it_has_and_the_rest_is_built_privately(project):
    project.run()
    set_modes(project.cache, 0o555)
    assert project.run(preexec_fn=obey_file_modes) == ("1", "")

    project.set_value(2)
    out, err = project.run("print(answer(), answer())", preexec_fn=obey_file_modes)

    assert out == "2 2"
    assert "is read-only" in err
    assert len(err.splitlines()) == len(project.libraries()) == 1
    assert not list(project.temp.iterdir())
    set_modes(project.cache, 0o755)


@pytest.mark.parametrize("place", ["file", "file/below", "dangling"])
def test_a_cache_that_cannot_be_a_folder(project, place):
    (project.root / "file").write_text("mine")
    (project.root / "dangling").symlink_to("nowhere")

    out, err = project.run(KERNEL_LOADER_CACHE=project.root / place, TMPDIR=project.root / "file")

    assert out == "1"
    assert "is not a folder" in err
    assert (project.root / "file").read_text() == "mine"


@pytest.mark.parametrize("mode", [0o777, 0o1777])
def test_nothing_is_loaded_from_a_world_writable_cache(project, mode):
    project.run()
    project.cache.chmod(mode)

    out, err = project.run("print(Tiny().build_jit()._name)")

    assert out.startswith(str(project.temp))
    assert "world-writable" in err


def test_a_sticky_parent_is_fine_and_no_umask_opens_the_cache(project):
    project.root.chmod(0o1777)
    project.run(preexec_fn=lambda: os.umask(0))

    assert project.run() == ("1", "")
    made = [project.cache, *project.cache.rglob("*")]
    assert not [path for path in made if path.stat().st_mode & stat.S_IWOTH]


def test_the_default_cache_is_the_users_cache_folder(project):
    project.run(KERNEL_LOADER_CACHE="", HOME=project.root, XDG_CACHE_HOME=project.root / "xdg")

    assert list((project.root / "xdg" / "kernel-loader").rglob("*.so"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_disk_that_fills_while_compiling_moves_the_build(project):
    compiler = project.compiler('case "$PWD" in */cache/*) cat "$0" > /dev/full; exit 1;; esac')

    assert project.run(CXX=compiler)[0] == "1"
    assert project.compilations() == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_when_every_disk_is_full_the_error_says_so(project):
    error = project.fail(CXX=project.compiler('cat "$0" > /dev/full; exit 1'))

    assert "No space left on device" in error
    assert "set KERNEL_LOADER_CACHE or TMPDIR" in error


@pytest.mark.parametrize(
    "replace", ["raise OSError(28, 'No space left on device')", "pass"], ids=["fails", "is-hidden"]
)
def test_the_copy_just_built_is_loaded_if_publishing(project, replace):
    code = f"def replace(*paths): {replace}\nos.replace = replace\nprint(answer(), answer())"

    assert project.run(code, CXX=project.compiler())[0] == "1 1"
    assert project.compilations() == 1
    assert not project.libraries() + list(project.cache.rglob("*.part"))


def test_a_cache_that_forbids_running_code_is_read_through_a_copy(project):
    project.run()
    code = """
real = ctypes.CDLL
def noexec(path):
    if "/cache/" in str(path): raise OSError(f"{path}: failed to map segment from shared object")
    return real(path)
ctypes.CDLL = noexec
print(answer())
"""
    assert project.run(code) == ("1", "")
