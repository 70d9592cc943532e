"""clang-tidy finds a fault in whichever file of a batch it lies."""

import json
import re
import shutil

import pytest

import tidy

pytestmark = pytest.mark.skipif(not shutil.which("clang-tidy"), reason="there is no clang-tidy")

CLEAN = "int clean_N() { return 0; }"
FAULTS = {
    "modernize-use-nullptr": "int* null_N() { return 0; }",
    "readability-identifier-naming": "int BadName_N() { return 0; }",
    "readability-duplicate-include": "#include <stddef.h>\n#include <stddef.h>",
    "misc-unused-parameters": "int unused_N(int value) { return 0; }",
    "misc-unused-using-decls": "namespace n_N { void f_N(); }\nusing n_N::f_N;",
    "misc-unused-alias-decls": "namespace n_N {}\nnamespace alias_N = n_N;",
    "clang-diagnostic-error": "int broken_N() { return missing; }",
}


@pytest.fixture
def run(tmp_path, capsys):
    def findings_in(sources):
        (tmp_path / "src").mkdir()
        entries = []
        for number, source in enumerate(sources):
            file = tmp_path / "src" / f"{number}.cpp"
            file.write_text(source.replace("_N", f"_{number}") + "\n")
            entries.append({"file": str(file), "command": f"c++ -std=c++20 -o x.o -c {file}"})
        (tmp_path / "compile_commands.json").write_text(json.dumps(entries))
        status = tidy.main([str(tmp_path), "--jobs=1"])
        found = re.findall(r"^\S*/(\d+)\.cpp:.* error: .*\[([\w-]+)", capsys.readouterr().out, re.M)
        assert status == bool(found)
        return sorted((int(number), check) for number, check in found)

    return findings_in


@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_is_found_in_every_file(run, check):
    count = tidy.FILES_IN_A_BATCH + 1
    assert run([FAULTS[check]] * count) == [(number, check) for number in range(count)]


def test_clean_files_pass(run):
    assert run([CLEAN] * 3) == []


def test_files_may_share_a_private_name(run):
    private = "static int helper() { return 0; }\n"
    sources = [private + CLEAN, private + CLEAN, private + FAULTS["modernize-use-nullptr"]]
    assert run(sources) == [(2, "modernize-use-nullptr")]
