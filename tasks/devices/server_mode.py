"""Drives executor_runner's --server_mode, which makes a call for each line that it is sent."""

from collections.abc import Sequence

INPUT, OUTPUT = "next", "last"
"""The bases of the files that it reads again, and writes again, for each call."""


def feeder(turns: range, inputs: int, outputs: Sequence[int]) -> str:
    """A shell command. It moves the inputs of each turn into place, and its outputs away.

    It needs no log. The last output's file is opened once the others are whole, and a file that is
    renamed is still written to its end.
    """
    return f"""\
turn={turns.start}
while [ "$turn" -lt {turns.stop} ]; do
  for at in {" ".join(map(str, range(inputs)))}; do mv "input$turn-$at.bin" "{INPUT}-$at.bin"; done
  echo
  until [ -e {OUTPUT}-{outputs[-1]}.bin ]; do
    if [ -s runner ] && ! kill -0 "$(cat runner)" 2>/dev/null; then exit; fi
    sleep 0.01 2>/dev/null
  done
  for at in {" ".join(map(str, outputs))}; do
    mv "{OUTPUT}-$at.bin" "out/call$turn-$at.bin"
    [ "$turn" -ge 0 ] || rm "out/call$turn-$at.bin"
  done
  turn=$((turn + 1))
done"""
