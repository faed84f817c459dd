"""What ptxas is given: no packed integer sum, whose constant some versions drop, and a wait before all else."""

import re
import subprocess

import pytest
from triton import knobs

from hipserve.engines.toolchain import assembly, compile_kernel
from hipserve.engines.toolchain.ptx import pair_float64_products, unpack_integers
from hipserve.graph import Graph
from hipserve.planner import Options, draft
from hipserve.target import Target
from tests.devices.test_pooling_grid import PACKED, graph_of

MINUS_ONE = """.version 8.7
.target sm_90a
.address_size 64
.visible .entry minus_one(.param .u64 pointer) {
    .reg .b32 %r<5>; .reg .b16 %h; .reg .b64 %p;
    ld.param.u64 %p, [pointer]; ld.global.b32 %r0, [%p];
    mov.b32 %r1, 255;
    add.s16x2 %r2, %r0, %r1;
    mov.b32 {%h, _}, %r2; cvt.u32.u16 %r3, %h; cvt.s32.s8 %r4, %r3;
    st.global.b32 [%p], %r4; ret;
}
"""


def test_the_constant_reaches_the_machine_code(tmp_path):
    (tmp_path / "kernel.ptx").write_text(unpack_integers(MINUS_ONE))
    subprocess.run([knobs.nvidia.ptxas.path, "-arch=sm_90a", "kernel.ptx", "-o", "cubin"], cwd=tmp_path, check=True)
    code = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "cubin"], text=True)
    assert re.search(r"ADD\S* R\d+, R\d+, (0xff|0xffffffff|-0x1)\b", code) and "16x2" not in code


def test_a_generated_kernel_has_no_packed_sums():
    target = Target.named("sm_90")
    drafted = draft(graph_of(*PACKED), target)
    assert not re.search(r"[su]16x2", assembly(drafted.sources[drafted.plan.steps[0].calls[0].kernel], target))


@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
def test_a_kernel_starts_early_only_if_it_waits_before_it_touches_memory(name, tmp_path):
    graph, target = Graph(), Target.named(name)
    graph.relu(graph.tensor("x", (4096,))).set_output()
    (source,) = draft(graph.validate(), target).sources.values()
    binary = compile_kernel(source, target)
    (tmp_path / "cubin").write_bytes(binary.image)
    code = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "cubin"], text=True)
    waits = re.search("ACQBULK|LDG|STG", code)[0] == "ACQBULK"
    assert waits == binary.starts_early == (name == "sm_90")


@pytest.mark.parametrize("allow_tf32, factors", [(0, "f64.f64"), (1, "tf32.tf32")])
def test_float32_factors_keep_their_bits_unless_asked(allow_tf32, factors):
    graph, target = Graph(), Target.named("sm_90")
    graph.matmul(graph.tensor("a", (4096, 256)), graph.tensor("b", (256, 4096))).set_output()
    (source,) = draft(graph.validate(), target, Options(knobs={"allow_tf32": allow_tf32})).sources.values()
    assert set(re.findall(r"mma\S*\.(f64\.f64|tf32\.tf32)", assembly(source, target))) == {factors}


def test_hopper_multiplies_float64_sixteen_rows_at_a_time():
    graph, target = Graph(), Target.named("sm_90")
    graph.sdpa(*(graph.tensor(name, (2, 4, 512, 64)) for name in "qkv"))[0].set_output()
    drafted = draft(graph.validate(), target)
    text = assembly(drafted.sources[drafted.plan.steps[0].calls[0].kernel], target)
    assert set(re.findall(r"mma\S*\.m(\d+)n8", text)) == {"16"}


def eight_rows(total, left, right):
    return f"mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {{ {total} }}, {{ {left} }}, {{ {right} }}, {{ {total} }};"


@pytest.mark.parametrize(
    "between, is_paired",
    [
        ("// a comment", True),
        ("mov.b64 %c2, %zero;", True),
        (eight_rows("%c4, %c5", "%a0", "%b1"), True),
        ("mov.b64 %x, %c0;", False),
        ("mov.b64 %a0, %x;", False),
        ("mov.b64 %b0, %x;", False),
        ("$L__BB0_1:", False),
        (eight_rows("%c0, %c1", "%a0", "%b1"), False),
        (eight_rows("%c4, %c5", "%c1", "%b1"), False),
    ],
)
def test_products_are_paired_only_across_what_they_do_not_touch(between, is_paired):
    ptx = "\n".join([eight_rows("%c0, %c1", "%a0", "%b0"), between, eight_rows("%c2, %c3", "%a1", "%b0"), "ret;", ""])
    edited = pair_float64_products(ptx)
    pair = "{ %c0, %c1, %c2, %c3 }, { %a0, %a1 }, { %b0 }, { %c0, %c1, %c2, %c3 };"
    assert (pair in edited and between in edited) if is_paired else edited == ptx
