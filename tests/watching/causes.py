"""Makes one kind of trouble after another, and checks in Chromium that the dashboard names it and then clears."""

import re
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright
from traffic import give_up, send, traffic

chromium, url, public, model, folder, scripted, closed_port, *workers = sys.argv[1:]
expect.set_options(timeout=60_000)


def says(page, text):
    expect(page.locator("#status")).to_contain_text(re.compile(text))
    expect(page.locator("#status")).not_to_contain_text("Nothing is wrong")


def clears(page):
    with traffic(public, model):
        expect(page.locator("#status")).to_contain_text("Nothing is wrong.")
        expect(page.locator("#totals")).to_contain_text(re.compile(r"Workers up(\d) / \1"))


def admin(page, method, path, **options):
    assert page.request.fetch(f"{url}/{path}", method=method, **options).ok


def nothing_is_cut_off(page, name):
    for width in [390, 1280]:
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
        overflowing = "all => all.filter((one) => one.scrollWidth > one.clientWidth).map((one) => one.id)"
        assert page.locator("main .scroll, main td").evaluate_all(overflowing) == []


def streams_that_end_in_an_error(page):
    with traffic(public, model, stream=True, x_fail="event"):
        says(page, r"failed in the last \d+ s: the worker ends its replies with an error \(500\)")
        expect(page.locator("#totals")).to_contain_text("Error rate100%")


def one_worker_that_denies_everything(page):
    # Under so light a load, least_wait may send it nothing.
    admin(page, "PUT", "admin/policy", data={"policy": "round_robin"})
    with traffic(public, model, x_fail="401", x_only=workers[0].rsplit(":")[-1]):
        says(page, rf"{workers[0]} \(it answers 401\)")
    clears(page)
    admin(page, "POST", "admin/policy/rollback")


def workers_that_never_answer(page):
    stuck = [send(public, model, stream=True, x_fail="hang") for _ in range(6)]
    says(page, "Not answering 6 requests")
    give_up(stuck)
    says(page, "were given up")


def a_flood(page):
    admin(page, "PUT", "admin/filter", data={"filter": "fair_share", "settings": {"max_in_flight": 1}})
    flood = [send(public, model, x_fail="hang", x_tenant_id="flood") for _ in range(2)]
    expect(page.locator("#tenants tr", has_text="flood")).to_contain_text("flood2")
    flood += [send(public, model, x_fail="hang", x_tenant_id="flood", x_request_id="waiter") for _ in range(3)]
    says(page, r"3 requests of flood have waited up to \d+ s for room on a worker .*behind flood's 2 in flight")
    expect(page.locator("#tenants tr", has_text="flood")).to_contain_text(re.compile(r"3up to [\d.]+\ss"))
    expect(page.locator("#policies tr", has_text="fair_share")).to_contain_text(re.compile("max_in_flight = 1.*3 held"))
    expect(page.locator("#models tr", has_text=model).first).to_contain_text(f"{model}253")
    nothing_is_cut_off(page, "flood")
    page.locator("#waiting tbody tr").press("Enter")
    expect(page.locator("dialog")).to_contain_text("still waits for room on a worker")
    page.keyboard.press("Escape")
    expect(page.locator("#waiting tbody tr")).to_be_focused()
    give_up(flood[2:])
    expect(page.locator("#decisions tbody tr").first).to_contain_text(re.compile(r"held for [\d.]+\ss, then abandoned"))
    give_up(flood[:2])
    admin(page, "DELETE", "admin/filter", params={"name": "fair_share"})


def a_policy_that_rejects(page):
    wasm = {"data": Path(scripted).read_bytes(), "headers": {"content-type": "application/wasm"}}
    admin(page, "PUT", "admin/policy", params={"name": "gate"}, **wasm)
    with traffic(public, model, x_script="reject 403", x_request_id="turned-away"):
        says(page, "were refused .* rejected by the policy gate with 403")
    page.locator("#status").get_by_role("button", name="Show one").first.click()
    expect(page.locator("dialog")).to_contain_text("Not served: rejected by the policy gate")
    page.keyboard.press("Escape")
    admin(page, "POST", "admin/policy/rollback")

    admin(page, "PUT", "admin/policy/shadow", params={"name": "gate"}, **wasm)
    for script in ["reject 403", "error"]:
        send(public, model, x_script=script, x_request_id=script[:5]).getresponse().read()
    page.get_by_text("The last fault of gate").click()
    page.get_by_text("Its last disagreements").click()
    expect(page.locator("#rollouts pre")).to_be_visible()
    page.locator("#rollouts tr", has_text="rejec").click()
    expect(page.locator("dialog summary")).to_contain_text(["least_wait", "rejected by gate"])
    page.keyboard.press("Escape")

    send(public, "no-such-model", x_request_id="lost").getresponse().read()
    page.get_by_label("Request id").fill("lost")
    page.keyboard.press("Enter")
    expect(page.locator("dialog")).to_contain_text("404 model_not_found")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Request id")).to_be_focused()


def a_dead_worker_under_a_selection(page):
    page.locator("#status li").first.select_text()
    admin(page, "POST", "workers", data={"url": closed_port})
    says(page, f"Down: {closed_port} .*refused")
    admin(page, "PATCH", f"workers/{closed_port}", data={"draining": True})
    expect(page.locator("#status li")).to_contain_text(["Nothing is wrong.", f"Drained: {closed_port} (it is down)"])


def a_gateway_that_does_not_answer(page):
    page.route("**/admin/overview", lambda route: route.abort())
    says(page, "out of date")
    page.unroute("**/admin/overview")


with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=chromium).new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.goto(url)
    for step in [
        streams_that_end_in_an_error,
        one_worker_that_denies_everything,
        workers_that_never_answer,
        a_flood,
        a_policy_that_rejects,
        a_dead_worker_under_a_selection,
        a_gateway_that_does_not_answer,
    ]:
        step(page)
        clears(page)
    assert not errors, errors
