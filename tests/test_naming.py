from hypothesis import given
from hypothesis import strategies as st

from acceptance.probe.naming import fold, unfold

PARTS = st.one_of(st.integers(0, 12).map(str), st.sampled_from(["layers", "w1", "007", "q_proj", "t[3]"]))


@given(st.sets(st.lists(PARTS, min_size=1, max_size=4).map(".".join), max_size=40))
def test_folded_names_unfold_to_themselves(names):
    assert sorted(unfold(fold(names))) == sorted(names)


def test_a_large_model_folds_to_a_few_names():
    names = [f"layers.{layer}.experts.{expert}.w1" for layer in (0, *range(3, 61)) for expert in range(256)]
    assert fold(names) == ["layers.{0,3-60}.experts.{0-255}.w1"]
