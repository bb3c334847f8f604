"""Makes trouble for dashboard.rs's gateway, and checks in Chromium that the dashboard shows it."""

import re
import sys

from playwright.sync_api import expect, sync_playwright
from traffic import traffic

chromium, url, public, model, folder, *workers = sys.argv[1:]
expect.set_options(timeout=60_000)


def chat(page, count, **headers):
    body = {"model": model, "messages": [{"role": "user", "content": "hello"}]}
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    for _ in range(count):
        page.request.post(f"{public}/v1/chat/completions", data=body, headers=headers)


def push(page, **body):
    assert page.request.put(f"{url}/admin/policy", data=body).ok


def refreshed(page):
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.url.endswith("/admin/overview"))


def an_idle_fleet_with_a_crowded_engine(page):
    expect(page.locator("#hit-rate")).to_contain_text("No request has ended")
    crowded = page.locator("#workers tbody tr", has_text=workers[2].removeprefix("http://"))
    expect(crowded.first).to_contain_text(re.compile(r"200 \+ 300.*500 from others"))
    expect(page.locator("#status")).to_contain_text("waiting that others sent")
    for width in [390, 1280]:
        page.set_viewport_size({"width": width, "height": 900})
        expect(page.locator("#fleet-card").get_by_text(model)).to_have_count(1)
        assert page.evaluate(
            "document.querySelector('#workers').scrollWidth <= document.querySelector('#workers').clientWidth"
        )
        for cell in page.locator("#workers tbody td:nth-child(-n + 4)").all():
            expect(cell).to_be_in_viewport(ratio=0.99)
            assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        page.screenshot(path=f"{folder}/fleet-{width}.png")


def one_decision_of_many(page):
    chat(page, 1, x_request_id="same", x_fail="400")
    chat(page, 11, x_request_id="same", x_tenant_id="blue")
    rows, dialog = page.locator("#decisions tbody tr"), page.locator("dialog")
    expect(rows).to_have_count(12)
    rows.last.click()
    expect(dialog.locator("summary")).to_have_text(re.compile(r"\d+:\d\d:\d\d · least_wait · failed \(400\)"))
    expect(dialog).to_contain_text(re.compile(r"won\. It (had|tied).* lowest cost.*queue_ms: the wait"))
    page.screenshot(path=f"{folder}/why.png")
    page.keyboard.press("Escape")
    chat(page, 1, x_request_id="later")
    expect(rows.first).to_contain_text("later")
    expect(rows.last).to_be_focused()
    rows.first.press("Enter")
    page.get_by_role("button", name="Close").press("Enter")
    refreshed(page)
    expect(dialog).to_be_hidden()
    expect(page.locator("#tenants tbody tr")).to_contain_text(["blue"])
    expect(page.locator("#first-token")).to_contain_text("not streamed")

    rows.first.locator("td").nth(1).select_text()
    chat(page, 1)
    refreshed(page)
    assert page.evaluate("getSelection().toString().trim()") == "later"
    page.evaluate("getSelection().empty()")


def changes_of_policy(page):
    push(page, policy="round_robin")
    chat(page, 6)
    periods = page.locator("#hit-rate .period")
    expect(periods.last).to_have_text(re.compile("^round"))
    assert page.request.delete(f"{url}/workers/{workers[2]}").ok
    page.request.post(f"{url}/admin/policy/rollback")
    push(page, policy="random", model=model)
    expect(periods.last).to_have_text(re.compile("^ra"))
    page.request.post(f"{url}/admin/policy/rollback", params={"model": model})
    expect(periods.last).to_have_text(re.compile("^le"))
    expect(page.locator("#hit-rate .change title")).to_contain_text(["push", "rollback", "push", "no longer live"])
    chat(page, 4)
    expect(page.locator("#hit-rate .legend")).to_contain_text("Reported by engines: 90%")
    assert page.request.put(f"{url}/admin/policy/shadow", data={"policy": "lmetric"}).ok
    assert page.request.put(f"{url}/admin/policy/trial", data={"policy": "least_load"}).ok
    expect(page.locator("#rollouts h3")).to_contain_text(["trial: running", "shadow policy"])
    page.request.delete(f"{url}/admin/policy/trial")
    expect(page.locator("#rollouts")).to_contain_text("(the operator stopped it); least_wait is live again.")


def workers_that_fail(page):
    with traffic(public, model, x_fail="500"):
        expect(page.locator("#status .bad")).to_contain_text(["the worker answers 500", "it answers 500"])
        expect(page.locator("#totals .bad")).to_contain_text(["0 / 2", "%"])
        chat(page, 2, x_fail="429")
        expect(page.locator("#status")).to_contain_text("got 429")
        assert page.request.post(f"{url}/workers", data={"url": workers[2], "models": ["another"]}).ok
        expect(page.locator("#workers tbody td:first-child")).to_have_text(["erring", "erring", "up"])
        page.screenshot(path=f"{folder}/trouble.png", full_page=True)
        page.get_by_label("State").select_option("sick")
        expect(page.locator("#workers tbody tr")).to_have_count(2)
    line, healthy = (colour(page, selector) for selector in ["#errors span:has-text('429')", "#hit-rate span.second"])
    assert line != healthy


def colour(page, selector):
    return page.locator(selector).evaluate("element => getComputedStyle(element).color")


with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=chromium).new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    for step in [an_idle_fleet_with_a_crowded_engine, one_decision_of_many, changes_of_policy, workers_that_fail]:
        step(page)
    assert not errors, errors
