from pointsman import keep, keep_all
from rule import Filter
from testing import Request, Workers


def test_only_the_regions_requests_are_narrowed():
    workers = Workers(2, labels={"region": [None, "eu"]})
    assert Filter().apply(Request(headers={"x-region": "EU"}), workers) == keep([False, True])
    assert Filter().apply(Request(), workers) == keep_all()
