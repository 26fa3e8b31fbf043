#!/bin/sh
# Installs the wheel beside this script. Every package that the image has is held at its version,
# so pip can add what is missing but fails rather than replace anything.
set -eu
cd "$(dirname "$0")"
python3 -m pip list --format=freeze --exclude slotwise > held.txt
python3 -m pip install --no-cache-dir --constraint held.txt slotwise-*.whl
