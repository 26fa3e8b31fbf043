"""Takes a job and a folder, and writes a JSON line for each step and one for the outcome."""

import dataclasses
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from slotwise.common.errors import describe
from slotwise.merging.job import Job, MergeError


def _end_with_the_parent(draft: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(draft, ignore_errors=True)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # after Ctrl-C, the parent cleans up
    job, draft = Job(**json.loads(sys.argv[1])), Path(sys.argv[2])
    watcher = threading.Thread(target=_end_with_the_parent, args=[draft], daemon=True)
    watcher.start()
    to_parent = os.dup(1)
    os.dup2(2, 1)  # what the libraries print is no message

    def send(**message: object) -> None:
        try:
            os.write(to_parent, json.dumps(message).encode() + b"\n")
        except BrokenPipeError:
            watcher.join()

    try:
        send(step="importing peft")
        from slotwise.merging.child.merge import merge

        send(comparison=dataclasses.asdict(merge(job, draft, lambda step: send(step=step))))
    except MergeError as error:
        send(error=str(error))
    except Exception as error:
        send(error=describe(error))
    os._exit(0)  # an orderly exit would only take longer to free the same memory


if __name__ == "__main__":
    main()
