"""`banks --log` on each form of Nsight Compute's output, and `banks --ncu` on a stand-in for it."""

import json
import sys

import pytest

from tilesieve._lab.nsight import profiling
from tilesieve.cli import main

LOAD = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld"
STORE = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_st"
LDMATRIX = "sm__sass_l1tex_data_bank_conflicts_pipe_lsu_mem_shared_op_ldsm"
NAME = "void sum<32, 1>(float *)"
HEADING = f"  {NAME} (1, 1, 1)x(32, 1, 1), Context 1, Stream 7, Device 0, CC 9.0\n"
LONG_HEADER = '"ID","Process ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n'
ADVICE = (
    "causes on average a 8.0 - way bank conflict across all 1000 shared {}\n"
    "  requests.This results in {} bank conflicts,  which represent 87.5%\n"
)


def long_row(launch, metric, value):
    return f'"{launch}","83","{NAME}","{metric}","","{value}"\n'


LONG = LONG_HEADER + long_row(0, f"{LOAD}.sum", "7,000") + long_row(0, f"{STORE}.sum", 12)

# Each says that one launch had 7,000 load conflicts and 12 store conflicts.
FORMS = {
    "text": f"{HEADING}  {LOAD}.avg   53.03\n  {LOAD}.sum   7,000\n  {STORE}.sum   12\n",
    "text from an old version": f"{NAME}, 2021-Mar-04 10:11:12, Context 1, Stream 7\n"
    f"{LOAD}.sum 7000\n{STORE}.sum 12\n",
    "text in another locale": f"{HEADING}{LOAD}.avg  53,03\n{LOAD}.sum  7.000\n{STORE}.sum  12\n",
    "pasted with tabs": f"Function Name\t{NAME}\n{LOAD}.sum\t\t7 000\n{STORE}.sum [inst]\t12\n",
    "details": HEADING + ADVICE.format("load", 7000) + ADVICE.format("store", 12),
    "details beside counters": HEADING
    + f"{LOAD}.sum  7000\n{STORE}.sum  12\n"
    + ADVICE.format("load", 6999),
    "long CSV": LONG,
    "long CSV after the program's output": "==PROF== Profiling\nstep, loss\n" * 100 + LONG,
    "long CSV from a spreadsheet": f"Kernel Name;Metric Name;Metric Value\r\n"
    f"{NAME};{LOAD}.sum;7.000\r\n{NAME};{STORE}.sum;12\r\n;;\r\n",
    "raw CSV": f'"ID","Kernel Name","{LOAD}.sum","dram__bytes.sum","{STORE}.sum"\n'
    f'"","","","byte",""\n"0","{NAME}","7,000","4","12"\n',
    "source CSV": f'"Kernel Name","{NAME}",\n"Address","Source","L1 Wavefronts Shared Excessive"\n'
    '"0x0","  MOV R1, R2","0"\n"0x1","  LDS R0, [R1]","3000"\n"0x2","@!P0 LDS.64 R2, [R1]","4000"\n'
    '"0x3","  STS [R1], R0","12"\n',
    "source text": f"""\
----------- ------------------------ ------
Kernel Name {NAME}
----------- ------------------------ ------
Address     Source                   L1 Wav
                                     efront
                                     s Shar
                                     ed Exc
                                     essive
0x0               LDS R0, [R1]       7000
0x1               STS [R1], R0       12
----------- ------------------------ ------
""",
}


@pytest.fixture
def read(tmp_path, capsys):
    def read(text, *words, encoding="utf-8"):
        path = tmp_path / "ncu.log"
        path.write_bytes(text.encode(encoding))
        status = main(["banks", "--log", str(path), "--json", *words])
        output = capsys.readouterr()
        return status, json.loads(output.out)["kernels"] if output.out else output.err

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_counts(read, form, encoding):
    status, (kernel,) = read(FORMS[form], encoding=encoding)
    assert status == 0
    assert (kernel["name"], kernel["launches"], kernel["total"]) == (NAME, 1, 7012)
    assert kernel["conflicts"] == {"load": 7000, "store": 12}


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADING}{LOAD}.sum  100\n{HEADING}{LOAD}.sum  300\n",
        f"{LOAD}.sum  100\n{LOAD}.sum  300\n",
        LONG_HEADER + long_row(0, f"{LOAD}.sum", 100) + long_row(1, f"{LOAD}.sum", 300),
        f"{NAME} (1, 1, 1)x(32, 1, 1), Device 0, CC 9.0, Invocations 2\n"
        f"{LOAD}.sum    100.000000   300.000000   200.000000\n",
        "Kernel Name,Invocations,Metric Name,Minimum,Maximum,Average\n"
        f"scan,2,{LOAD}.sum,100.00,300.00,200.00\n",
    ],
)
def test_launches_are_summed(read, text):
    _, (kernel,) = read(text)
    assert (kernel["launches"], kernel["total"]) == (2, 400)


def test_ldmatrix_is_part_of_the_loads(read):
    _, (kernel,) = read(f"{HEADING}{LOAD}.sum  10\n{LDMATRIX}.sum  4\n{STORE}.sum  (!) n/a\n")
    assert kernel["conflicts"] == {"load": 10, "ldmatrix": 4}
    assert kernel["total"] == 10


def test_the_limit_sets_the_status(read):
    assert read(LONG, "--max", "7012")[0] == 0
    assert read(LONG, "--max", "7011")[0] == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no count"),
        (f"{HEADING}{LOAD}.avg  53.03\n", "holds no count"),
        ("==ERROR== ERR_NVGPUCTRPERM\n", "it says: ==ERROR== ERR_NVGPUCTRPERM"),
        (f"{HEADING}\n{LOAD}.sum  lots\n", f"line 3: {LOAD}.sum is 'lots'"),
        (f"{HEADING}{LOAD}.sum", f"line 2: {LOAD}.sum is ''"),
        ("\n" * 70 + LONG_HEADER + long_row(0, f"{LOAD}.sum", "-3"), "line 72"),
        ("NVR\0\2", "ncu --import"),
    ],
)
def test_a_bad_log_names_its_cause(read, text, cause):
    status, message = read(text)
    assert status == 2
    assert cause in message


@pytest.fixture
def ncu(tmp_path, monkeypatch):
    """Installs a stand-in that offers Hopper's metrics, and returns the file of its arguments."""

    def install(log, status=0):
        offered = [LOAD, STORE, LDMATRIX, LOAD.replace("shared", "global"), LOAD[: -len("_op_ld")]]
        script = tmp_path / "ncu"
        script.write_text(f"""#!{sys.executable}
import json, sys
if "--query-metrics" in sys.argv:
    print(*(name + "   Counter" for name in {offered!r}), sep="\\n")
    sys.exit()
json.dump(sys.argv, open({str(tmp_path / "arguments")!r}, "w"))
open(sys.argv[sys.argv.index("--log-file") + 1], "w").write({log!r})
sys.exit({status})
""")
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        return tmp_path / "arguments"

    return install


def test_ncu_profiles_a_command_with_the_metrics_that_the_device_has(ncu, capsys):
    record = ncu(LONG)
    assert main(["banks", "--ncu", "--", sys.executable, "--json", "a b; c"]) == 0
    assert "7012" in capsys.readouterr().out
    arguments = json.loads(record.read_text())
    assert arguments[-3:] == [sys.executable, "--json", "a b; c"]
    assert arguments[arguments.index("--metrics") + 1] == f"{LOAD}.sum,{STORE}.sum,{LDMATRIX}.sum"


@pytest.mark.parametrize(
    ("log", "status", "cause"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - no permission\n", 1, "NVreg_RestrictProfilingToAdminUsers"),
        ("==ERROR== The application returned an error code (3).\n", 3, "error code (3)"),
        ("==WARNING== No kernels were profiled.\n", 0, "launched no kernel"),
    ],
)
def test_ncu_refusals_say_what_to_do(ncu, capsys, log, status, cause):
    ncu(log, status)
    assert main(["banks", "--ncu", "--", sys.executable]) == 2
    assert cause in capsys.readouterr().err


def test_a_missing_ncu_says_what_to_do(capsys, monkeypatch):
    monkeypatch.setattr(profiling.shutil, "which", lambda *_args, **_options: None)
    assert main(["banks", "--ncu"]) == 2
    assert "Install it with the CUDA toolkit" in capsys.readouterr().err
