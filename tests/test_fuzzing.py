"""schemathesis on the OpenAPI spec of a real server: no request may get a fault or an undocumented answer."""

import os
import subprocess
import sys

import pytest
from support import tiny
from support.serving import server_process


@pytest.mark.slow
def test_generated_requests_get_documented_answers(tmp_path):
    pytest.importorskip("schemathesis")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # a made-up name must never reach the hub
    with server_process("serve", tiny.save(tmp_path / "tiny"), "--device", "cpu", cwd=tmp_path, env=offline) as url:
        base, _, token = url.partition("?token=")
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        start = "import gc; gc.set_threshold(100_000); from schemathesis.cli import schemathesis; schemathesis()"
        command = [sys.executable, "-c", start, "run"]
        command += [f"{base}openapi.json", "--header", f"Authorization: Bearer {token}"]
        command += ["--checks", checks, "--seed", "0", "--phases", "coverage,fuzzing"]
        command += ["--max-examples", os.environ.get("EXAMPLES", "8"), "--exclude-path-regex", "unload$"]
        command += ["--exclude-operation-id", "start_job_jobs_post"]  # it would fit lenses for hours
        command += ["--suppress-health-check", "filter_too_much,too_slow"]  # these judge its own generator
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=offline | {"NO_PROXY": "*"})
    assert done.returncode == 0, done.stdout
    assert "Tested:" in done.stdout
