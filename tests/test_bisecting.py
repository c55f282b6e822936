"""`blame`'s search. tests/live/test_first_hour.py runs the command with real training."""

from hypothesis import given
from hypothesis import strategies as st

from acceptance.pipeline.bisecting import bisect, moved


def locks(count):
    return (dict.fromkeys(map(str, range(count)), version) for version in "12")


@given(st.integers(1, 40).flatmap(lambda count: st.tuples(st.just(count), st.integers(0, count - 1))))
def test_the_culprit_is_found_in_a_logarithmic_number_of_tries(numbers):
    (count, culprit), tries = numbers, []

    def fails(versions):
        tries.append(versions)
        return versions[str(culprit)] == "2"

    found = bisect(
        *locks(count), lambda one, other, names: one | {name: other[name] for name in names}, fails
    )
    assert (moved(*found), len(tries) <= count.bit_length()) == ([str(culprit)], True)


@given(st.sets(st.sampled_from("01234567"), min_size=2))
def test_packages_that_force_each_other_stay_together_and_no_others_with_them(tied):
    def mix(one, other, names):
        return one | {name: other[name] for name in ({*names, *tied} if tied & set(names) else names)}

    assert moved(*bisect(*locks(8), mix, lambda versions: versions[min(tied)] == "2")) == sorted(tied)
