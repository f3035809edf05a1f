import pytest

import toys


def test_each_source_meets_each_target_and_each_cell_is_marked():
    sibling = toys.dataset("sibling", toys.samples(seed=1))
    stranger = toys.dataset("stranger", toys.samples(seed=2), disease="another")
    method, seen = toys.spy()
    results = toys.run(method, source=[toys.TOY, stranger], target=[toys.TOY, sibling, stranger])
    assert {(r.source, r.target): r.relation for r in results if r.source} == {
        ("toy", "toy"): "in-domain",
        ("toy", "sibling"): "cross-dataset",
        ("toy", "stranger"): "cross-disease",
        ("stranger", "toy"): "cross-disease",
        ("stranger", "sibling"): "cross-disease",
        ("stranger", "stranger"): "in-domain",
    }
    assert len(seen) == 2 * 6  # one pretraining for each source
    assert sum(record.floor for record in results) == 3 * 3


@pytest.mark.usefixtures("one_floor")
@pytest.mark.parametrize(
    ("ours", "theirs", "relation"),
    [
        ({"cohort": "trial"}, {}, "in-domain"),
        ({"cohort": "own"}, {}, "cross-dataset"),
        ({"cohort": "trial"}, {"disease": "another"}, "cross-disease"),
    ],
)
def test_datasets_of_one_named_cohort_and_disease_are_one_domain(ours, theirs, relation):
    pool = toys.dataset("pool", toys.samples(seed=1), **ours, **theirs)
    results = toys.run(toys.Linear, source=pool, target=toys.dataset("lab", toys.samples(), **ours))
    assert [record.relation for record in results if record.source] == [relation]
