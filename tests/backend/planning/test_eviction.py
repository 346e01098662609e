"""Which models give way."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_console.backend.planning.eviction import Resident, victims

sizes = st.integers(0, 100)
residents = st.lists(
    st.builds(Resident, st.uuids().map(str), sizes, st.booleans(), st.booleans(), sizes)
)


@settings(derandomize=True)
@given(residents, sizes, sizes)
def test_an_eviction_plan_fits_and_spares_what_it_can(loaded, needed, limit):
    chosen = victims(loaded, needed, limit)
    if chosen is None:
        assert sum(r.size for r in loaded if r.pinned) + needed > limit
        return
    kept = [resident for resident in loaded if resident not in chosen]
    assert sum(r.size for r in kept) + needed <= limit
    assert not any(resident.pinned for resident in chosen)
    if chosen:
        assert sum(r.size for r in kept) + chosen[-1].size + needed > limit
    if any(resident.busy for resident in chosen):
        assert all(resident.busy or resident.pinned for resident in kept)
