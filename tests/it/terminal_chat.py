"""Types into the `baton chat` command that is given as arguments, through a pseudo-terminal."""

import os
import pty
import sys

CTRL_A, CTRL_C, CTRL_D = "\x01", "\x03", "\x04"
PROMPT = "> "


def type_until(terminal: int, keys: str, *fragments: str) -> None:
    os.write(terminal, keys.encode())
    shown = b""
    for fragment in fragments:
        while fragment.encode() not in shown:
            chunk = os.read(terminal, 4096)
            assert chunk, f"the chat ended before {fragment!r}"
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
            shown += chunk
        shown = shown.partition(fragment.encode())[2]


def main() -> None:
    child, terminal = pty.fork()
    if child == 0:
        os.execve(sys.argv[1], sys.argv[1:], {"TERM": "xterm"})
    type_until(terminal, "", PROMPT)
    type_until(terminal, "Write a very long story about a dragon.\r", "\n", " a ")
    type_until(terminal, CTRL_C, "[stopped", PROMPT)
    type_until(terminal, "Never mind" + CTRL_C, "\n", PROMPT)
    type_until(terminal, f"the capital of France?{CTRL_A}What is \r", "is Paris.", PROMPT)
    type_until(terminal, CTRL_D, "\n")
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    main()
