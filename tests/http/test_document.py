"""The daemon does what its OpenAPI document says, for requests that schemathesis draws from it."""

import subprocess
import sys

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
]
SETTINGS = """
[parameters]
"path.model" = "drawn"

[checks.negative_data_rejection]
expected-statuses = [400, 404, 409, 413]
"""


def test_drawn_requests_get_the_documented_responses(web, tmp_path):
    web.model = "drawn"
    web("learn_many", X=[{"amount": i} for i in range(50)], y=["ok"] * 25 + ["fraud"] * 25)
    web("predict", x={"amount": 1}, id="order-17", reasons=True)
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{web.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {web.token}", "--checks", ",".join(CHECKS)]
    command += ["--phases", "examples,fuzzing", "--max-examples", "3", "--seed", "1"]
    command += ["--exclude-operation-id", "drop", "--suppress-health-check", "all"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-6000:]
