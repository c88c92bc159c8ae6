"""What each GPU target's kernels take of a card, as the compiler recorded it in the wheel.

Most of these cards aren't at hand, so this is what shows a kernel that would spill or not launch.
Dynamic shared memory is checked by static_asserts, and by the suite under each generation's limits.
"""

import re
from collections import defaultdict, namedtuple

import pytest

from machine import run

TARGETS = "sm_75", "sm_80", "sm_90a", "sm_100", "sm_120"
STATIC_SHARED_BYTES = 48 << 10
# Bytes of stack for a thread, which are spilled registers or small indexed arrays.
USUAL_STACK_BYTES = 64
MORE_STACK_BYTES = {"attend_parts": 256, "measure_updates": 256, "norm": 128, "update": 640}

Kernel = namedtuple("Kernel", "name registers stack shared local")


@pytest.fixture(scope="module")
def kernels(from_cuda_wheel, scratch):
    report = run("cuobjdump", "-res-usage", from_cuda_wheel.site / "quaver/libquaver_cuda.so")
    (scratch / "kernels").write_text(report)
    report = run("sh", "-c", 'c++filt <"$0"', scratch / "kernels")
    pattern = r"arch = (\w+)|Function (.+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)"
    found, target = defaultdict(list), None
    for arch, name, *amounts in re.findall(pattern, report.replace("(anonymous namespace)::", "")):
        target = arch or target
        if name:
            found[target].append(Kernel(name.removeprefix("void "), *map(int, amounts)))
    return found


def test_every_target_has_every_kernel(kernels):
    names = {target: {each.name for each in found} for target, found in kernels.items()}
    assert set(names) == set(TARGETS)
    assert all(each == names["sm_80"] and len(each) > 200 for each in names.values())


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_fit_in_shared_memory_and_hardly_spill(kernels, target):
    def stack_limit(kernel):
        return MORE_STACK_BYTES.get(re.match(r"\w+", kernel.name)[0], USUAL_STACK_BYTES)

    # Turing's variants run elsewhere only in tests.
    used = [k for k in kernels[target] if target == "sm_75" or not is_for_turing(k)]
    assert [k for k in used if k.shared > STATIC_SHARED_BYTES or k.local] == []
    assert [k for k in used if k.stack > stack_limit(k)] == []


def is_for_turing(kernel):
    return is_turing_product(kernel) or re.match(r"mma_attention_backward<.*true>", kernel.name)


def is_turing_product(kernel):
    return re.match(r"int8_product<.*MmaShape<[\d, ]+true>", kernel.name)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_the_products_keep_their_sums_in_registers(kernels, target):
    """The Hopper kernels are empty on the other targets, and must not be on their own."""
    on_wgmma = [k for k in kernels[target] if k.name.startswith("run_blocks<")]
    on_mma = [k for k in kernels[target] if k.name.startswith("int8_product<")]
    products = on_wgmma + [k for k in on_mma if not is_turing_product(k)]
    assert on_wgmma
    assert [k for k in products if k.stack] == []
    assert all((k.registers > 32) == (target == "sm_90a") for k in on_wgmma)
