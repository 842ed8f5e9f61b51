"""Finding the data files that some code reads, among the texts that it holds.

A file that the code writes, such as a log, changes with every run and must not count as an input.
Without running the code that can only be judged line by line: a text is an output if it, or a
variable that holds it, is on a line that writes.
"""

import dis
import os
import re
from collections import defaultdict
from pathlib import Path
from types import CodeType

WRITES = re.compile(
    r"write_(text|bytes)|writeto|touch|unlink|save\w*|tofile|to_(csv|hdf|json|pickle)|FileHandler"
)
WRITING_MODE = re.compile(r"[wax][bt]?\+?|r[bt]?\+")
OPENS = {"open", "File"}
READS = re.compile(r"(load|read)\w*|genfromtxt|fromfile|getdata")
LONGEST_PATH = 1000


class NamedFiles:
    def __init__(self) -> None:
        self._texts: set[str] = set()
        self._folders = {Path()}
        self._lines: list[set[str]] = []
        self._written: set[str] = set()
        self._held: defaultdict[str, set[str]] = defaultdict(set)
        """The names and texts that each variable was made from."""
        self._arguments: dict[str, set[str]] = {}

    def add_text(self, text: str, variable: str = "-") -> None:
        if 0 < len(text) < LONGEST_PATH:
            self._texts.add(text)
            self._held[variable].add(text)

    def add_code(self, code: CodeType, folder: Path) -> None:
        """One code object, without those nested in it, whose file lies in `folder`."""
        self._folders.add(folder)
        self._arguments[code.co_name] = set(code.co_varnames[: code.co_argcount]) - {"self"}
        lines: defaultdict[int | None, list[dis.Instruction]] = defaultdict(list)
        for instruction in dis.get_instructions(code):
            lines[instruction.positions and instruction.positions.lineno].append(instruction)
        for instructions in lines.values():
            self._add_line(instructions)

    def _add_line(self, instructions: list[dis.Instruction]) -> None:
        names, texts, stored = set(), set(), set()
        for instruction in instructions:
            values = instruction.argval
            for value in values if isinstance(values, tuple) else (values,):
                if not isinstance(value, str):
                    continue
                if instruction.opname == "LOAD_CONST":
                    texts.add(value)
                    self.add_text(value)
                elif instruction.opname.startswith("STORE"):
                    stored.add(value)
                else:
                    names.add(value)
        self._lines.append(names | texts)
        opens_to_write = names & OPENS and any(map(WRITING_MODE.fullmatch, texts))
        if opens_to_write or any(map(WRITES.fullmatch, names)):
            self._written |= names | texts
        elif not names & OPENS and not any(map(READS.fullmatch, names)):
            for variable in stored:
                self._held[variable] |= names | texts

    def inputs(self) -> set[Path]:
        """The files that exist under a name that the code holds and does not write."""
        outputs = self._made_into(self._written)
        writers = {name for name, arguments in self._arguments.items() if arguments & self._written}
        for line in self._lines:
            if line & writers:
                outputs |= {one for one in line if one in self._texts}
                outputs |= {text for one in line for text in self._held[one] & self._texts}
        below = (folder / text for folder in self._folders for text in self._texts)
        folders = self._folders | set(filter(os.path.isdir, below))
        paths = (folder / text for folder in folders for text in self._texts - outputs)
        return {path.resolve() for path in filter(os.path.isfile, paths) if path.suffix != ".log"}

    def _made_into(self, names: set[str]) -> set[str]:
        """The names, and all that went into them."""
        found, waiting = set(names), list(names)
        while waiting:
            new = self._held[waiting.pop()] - found
            found |= new
            waiting += new
        return found
