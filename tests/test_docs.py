"""The manual's commands run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess

import pytest
from harness import PROGRAM, ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# The commands of these need another pipeline, which the family's own tests serve.
OTHER_PIPELINES = {"qwen3-omni.md", "voxtral.md", "wan.md"}
CLIENT_COMMANDS = ("curl", "omnistage status", "omnistage trace", "omnistage scale", "omnistage bench --")


def commands(page):
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S))
    return blocks.replace("\\\n", "").replace("target/release/", "").splitlines()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_run_against_a_server(page, voice, tmp_path):
    (tmp_path / "omnistage").symlink_to(PROGRAM)
    (tmp_path / "talk.m4a").write_bytes(voice.speak("Hello.", response_format="aac"))
    request_id = voice.json("/v1/traces")["data"][0]["id"]
    variables = os.environ | {"OMNISTAGE_URL": voice.url, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for command in commands(page):
        if command.startswith(CLIENT_COMMANDS) and page.name not in OTHER_PIPELINES:
            line = command.replace("localhost:8000", f"--fail {voice.url}").replace("REQUEST_ID", request_id)
            result = subprocess.run(line, shell=True, cwd=tmp_path, env=variables, capture_output=True, timeout=300)
            assert result.returncode == 0, (command, result.stderr)
        elif command.startswith("omnistage"):
            # A wrong flag is an error before the help is reached.
            assert run(*shlex.split(command, comments=True)[1:], "--help").returncode == 0, command
    voice.wait_until_idle()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                page.name,
                anchor,
            )
