"""The routing, the experts and the grouped product, by the checks that the other back ends meet."""

import pytest

from fp8 import groups
from moe import checks
from moe.cases import random_case
from sennit import moe

OF_GROUPS = (
    groups.check_each_layout,
    groups.check_each_size_of_group,
    groups.check_that_a_gpu_gives_nan_for_unsound_offsets,
)


@pytest.mark.parametrize(
    "check",
    [*checks.OF_LOGITS, *checks.OF_ROUTE, *checks.OF_EXPERTS, *OF_GROUPS],
    ids=lambda check: check.__name__,
)
def test_on_each_card(card, check):
    check("cpu", card.fp8_types[0])


def test_three_launches_in_which_each_block_has_several_tiles(card):
    card.resident = 1
    with card.current(cus=8):
        checks.assert_is_right(random_case("mxfp4", 50, 20, 544, 160, 4, e4m3=card.fp8_types[0]), "cpu")
    assert card.launched == [f"moe_portable_{name}" for name in ("sort", "product", "product")]


def test_terms_take_no_launch_for_a_sum(card):
    moe.experts(**random_case("mxfp4", 70, 3, 64, 32, e4m3=card.fp8_types[0]).arguments(), summed=False)
    assert card.launched == [f"moe_portable_{name}" for name in ("sort", "product", "product")]
