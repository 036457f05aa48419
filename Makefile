PROMPT ?= In two sentences, why is the sky blue?

.PHONY: setup build wheel run test test-cluster test-install test-gpu soak lint bench

setup:
	@scripts/setup.sh

build: setup
	cargo build --release --locked

wheel: setup
	.venv/bin/pip install --quiet 'maturin>=1.17,<2'
	.venv/bin/maturin build --out dist

run: build
	target/release/omnistage run "$$PROMPT" -o reply.wav

test: build
	@scripts/setup.sh python
	cargo test --release --locked
	.venv/bin/pytest

test-cluster: build
	@scripts/setup.sh python
	@scripts/setup-cluster.sh
	.venv/bin/pytest tests/cluster

test-install:
	scripts/test-install.sh

# One at a time, since some fill the card's memory.
test-gpu: build
	@scripts/setup.sh python
	cargo test --release --locked -- --ignored --test-threads 1
	OMNISTAGE_TEST_GPU=1 .venv/bin/pytest tests/test_wan_gpu.py

soak: build
	@scripts/setup.sh python
	OMNISTAGE_SOAK_SECONDS=$${OMNISTAGE_SOAK_SECONDS:-1800} .venv/bin/pytest -q -s tests/test_soak.py

lint:
	@scripts/setup.sh python
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --release --locked --all-targets -- -D warnings
	cd packaging && cargo fmt --check && OMNISTAGE_PREBUILT=/bin/true cargo clippy --locked -- -D warnings
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: build
	@scripts/setup.sh python
	.venv/bin/pip install --quiet --requirement benches/requirements.txt
	.venv/bin/pip install --quiet --no-deps vllm-omni==0.30.0 sglang-omni==0.1.9
	.venv/bin/python benches/compare.py
	.venv/bin/python benches/cluster.py
	.venv/bin/python benches/wide.py

export PROMPT
