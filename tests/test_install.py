"""The wheel, the doctor, and life offline. The wheel holds the program as built; `make test-install` builds anew."""

import os
import re
import shutil
import socketserver
import subprocess
import sys
import threading
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import PROGRAM, ROOT, run, samples
from huggingface_hub.constants import HF_HUB_CACHE

TORCH = Path(find_spec("torch").origin).parent
PYTHON = "python{}.{}".format(*sys.version_info)
SHORT = "--set=thinker.sampling.max_tokens=8"


def call(*command, env=None, cwd="/"):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, env=env, cwd=cwd)


def succeed(*command, **options):
    result = call(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_speaks(program, folder, env):
    assert succeed(program, "run", "Say hello.", "-o", folder / "reply.wav", SHORT, env=env)
    sound, rate = samples((folder / "reply.wav").read_bytes())
    assert len(sound) > rate / 4 and abs(sound).max() > 0.05


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The program gets the search path that packaging/build.rs would link it with, so it forgets where torch was."""
    folder = tmp_path_factory.mktemp("wheel")
    path = re.search(r"Library rpath: \[(.*)\]", succeed("readelf", "--dynamic", PROGRAM))[1]
    relative = path.replace(path.split("/lib:")[0], "$ORIGIN/../torch").ljust(len(path), "\0")
    (folder / "program").write_bytes(Path(PROGRAM).read_bytes().replace(path.encode(), relative.encode()))
    (folder / "program").chmod(0o755)
    env = os.environ | {"OMNISTAGE_PREBUILT": str(folder / "program"), "CARGO_TARGET_DIR": str(folder)}
    succeed(sys.executable, "-m", "maturin", "build", "--compression-method=stored", "--out", folder, env=env, cwd=ROOT)
    [wheel] = folder.glob("*.whl")
    return wheel


def install(wheel, prefix):
    succeed(sys.executable, "-m", "pip", "install", "--no-deps", "--ignore-installed", "--prefix", prefix, wheel)


def add_torch(packages):
    for name in ["torch", "nvidia"]:
        (packages / name).symlink_to(TORCH.parent / name)


@pytest.fixture
def venv(wheel, tmp_path):
    """The command and the packages of an environment that holds only our wheel."""
    folder = tmp_path / "an env"
    succeed(sys.executable, "-m", "venv", "--without-pip", folder)
    install(wheel, folder)
    yield folder / "bin/omnistage", folder / "lib" / PYTHON / "site-packages"
    shutil.rmtree(folder)


def test_the_wheel_has_the_programs_version_and_asks_for_torch(wheel):
    version = run("--version").stdout.split()[1]
    with zipfile.ZipFile(wheel) as files:
        assert "Requires-Dist: torch==2.11.0\n" in files.read(f"omnistage-{version}.dist-info/METADATA").decode()
        assert not [name for name in files.namelist() if ".so" in name]


def test_an_installed_wheel_speaks_through_a_link_with_no_python_and_no_variable(venv, voice, tmp_path):
    command, packages = venv
    add_torch(packages)
    for python in command.parent.glob("python*"):
        python.unlink()
    (tmp_path / "link").symlink_to(command)
    check_speaks(tmp_path / "link", tmp_path, {"PATH": str(tmp_path), "HF_HUB_CACHE": HF_HUB_CACHE})


def test_a_user_install_takes_the_torch_of_its_own_python(wheel, tmp_path):
    # pip refuses --user in a virtual environment, and --prefix has the same layout.
    install(wheel, tmp_path)
    add_torch(tmp_path / "lib" / PYTHON / "site-packages")
    for other in ["python3.10", "python3.9"]:
        fake_torch(tmp_path / "lib" / other / "site-packages", "2.1.0")
    assert succeed(tmp_path / "bin/omnistage", "--version", env={}).startswith("omnistage ")


def test_a_torch_elsewhere_on_pythons_path_serves(venv):
    command, packages = venv
    (packages / "elsewhere.pth").write_text(str(TORCH.parent))
    assert succeed(command, "--version", env={}).startswith("omnistage ")


def test_files_may_be_links_into_an_installers_cache(venv, tmp_path):
    command, packages = venv
    add_torch(packages)
    for number, file in enumerate([command, packages / "omnistage/omnistage"]):
        file.symlink_to(file.rename(tmp_path / str(number)))
    assert succeed("./omnistage", "--version", env={}, cwd=command.parent).startswith("omnistage ")


def fake_torch(packages, version):
    (packages / "torch").mkdir(parents=True)
    (packages / "torch/version.py").write_text(f"__version__ = '{version}'\n")


def test_a_missing_or_wrong_torch_is_named_with_its_cure(venv):
    command, packages = venv
    cure = f"{command.parent}/python -m pip install torch==2.11.0"
    missing = call(command, "doctor", env={}, cwd=TORCH.parent)
    assert missing.returncode == 1 and f"{packages} has no torch" in missing.stderr and cure in missing.stderr
    fake_torch(packages, "2.12.1+cpu")
    wrong = call(command, "doctor", env={})
    assert wrong.returncode == 1 and f"{packages} has 2.12.1+cpu" in wrong.stderr and cure in wrong.stderr


def test_a_source_build_names_each_missing_tool(tmp_path):
    (tmp_path / "make").symlink_to(shutil.which("make"))
    hook = "import backend; backend.get_requires_for_build_wheel()"
    result = call(sys.executable, "-c", hook, env={"PATH": str(tmp_path)}, cwd=ROOT / "packaging")
    assert result.returncode == 1
    assert re.findall(r"- (Rust|a C\+\+ compiler|c?make)", result.stderr) == ["Rust", "a C++ compiler", "cmake"]


def library(path, source):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)
    return str(path)


def doctor(program=PROGRAM, **env):
    report = succeed(program, "doctor", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | env)
    return dict(line.split(": ", 1) for line in report.splitlines())


def test_the_doctor_finds_what_is_there():
    report = doctor()
    assert report["libtorch"] == f"2.11.0, in {TORCH.resolve()}/lib"
    assert report["ffmpeg"] == report["ffprobe"] == "found"
    assert report["cuda"].startswith("no device")


def test_the_doctor_explains_a_missing_ffmpeg_driver_and_library(venv, tmp_path):
    command, packages = venv
    (packages / "torch/lib").mkdir(parents=True)
    shutil.copy(TORCH / "version.py", packages / "torch")
    (packages / "nvidia").symlink_to(TORCH.parent / "nvidia")
    for name in ["libtorch_cpu.so", "libc10.so"]:
        (packages / "torch/lib" / name).symlink_to(TORCH / "lib" / name)
    (tmp_path / "libcuda.so.1").touch()
    report = doctor(command, PATH=str(tmp_path), LD_LIBRARY_PATH=str(tmp_path))
    for program in ["ffmpeg", "ffprobe"]:
        assert re.match("missing.*apt install ffmpeg", report[program])
    assert re.match("missing.*driver 580", report["driver"])
    assert re.search(r"_cuda\.so.*pip install", report["cuda"])


def test_the_doctor_explains_an_old_driver_and_a_partial_ffmpeg(tmp_path):
    library(tmp_path / "libcuda.so.1", "int cuDriverGetVersion(int *version) { *version = 12040; return 0; }")
    (tmp_path / "ffmpeg").symlink_to(shutil.which("true"))
    (tmp_path / "ffprobe").symlink_to(shutil.which("false"))
    report = doctor(PATH=str(tmp_path), LD_LIBRARY_PATH=str(tmp_path))
    assert re.match("too old: it supports CUDA 12.4.*driver 580", report["driver"])
    assert "without libx264" in report["ffmpeg"] and report["ffprobe"].startswith("broken")


def test_another_release_of_libtorch_is_refused(tmp_path):
    newer = library(tmp_path / "newer.so", "long aoti_torch_abi_version() { return 0x020c01L << 40; }")
    result = run("doctor", env=os.environ | {"LD_PRELOAD": newer})
    assert result.returncode == 1 and re.search("has 2.12.1.*pip install torch==2.11.0", result.stderr)


@pytest.fixture
def broken_hub():
    """Variables that point at a hub which answers nothing, and the connections that it got."""
    calls = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda *call: calls.append(call)) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02]).start()
        yield os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_address[1]}", "HF_HUB_OFFLINE": "0"}, calls
        hub.shutdown()


@pytest.mark.parametrize("offline", ["0", "1"])
def test_cached_models_speak_without_the_hub(voice, broken_hub, tmp_path, offline):
    env, calls = broken_hub
    check_speaks(PROGRAM, tmp_path, env | {"HF_HUB_OFFLINE": offline})
    assert not calls


@pytest.mark.parametrize("offline, cause", [("0", "cannot download"), ("1", "HF_HUB_OFFLINE is set")])
def test_a_model_that_is_not_cached_is_named_with_the_cause(broken_hub, tmp_path, offline, cause):
    env, calls = broken_hub
    result = run("run", "Hello.", env=env | {"HF_HUB_OFFLINE": offline, "HF_HUB_CACHE": str(tmp_path)})
    assert result.returncode == 1 and re.search(rf"cannot get the model \S+/\S+: {cause}", result.stderr), result.stderr
    assert bool(calls) == (offline == "0")


@pytest.mark.parametrize("words, offered", [("ser", "serve"), ("serve --random", "--random-weights")])
def test_bash_completes_commands_and_flags(words, offered):
    script = """source <("$0" completions bash); COMP_WORDS=(omnistage "$@"); COMP_CWORD=$#
        _omnistage omnistage "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    assert succeed("bash", "-c", script, PROGRAM, *words.split()) == offered + "\n"


@pytest.mark.parametrize("shell", ["zsh", "fish", "elvish", "powershell"])
def test_other_shells_get_a_script(shell):
    assert "random-weights" in succeed(PROGRAM, "completions", shell)
