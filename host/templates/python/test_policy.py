from pointsman import route
from policy import Policy
from testing import Request, Workers


def test_a_cached_prompt_outweighs_a_little_load():
    workers = Workers(2, in_flight=[0, 2], cached_tokens=[0, 3000])
    assert Policy().select(Request(prompt_tokens=4000), workers) == route(1, "least_work")
    assert workers.annotations["cost"] == [4000, 2000]


def test_an_avoided_worker_is_passed_over():
    workers = Workers(2, in_flight=[0, 9], labels={"url": ["http://a", "http://b"]})
    assert Policy(avoid="http://a").select(Request(), workers) == route(1, "least_work")
