"""A form saves and runs what it shows, and only what the person changed."""

import asyncio
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import Error, expect

from mlx_console.backend.engines import install
from mlx_console.backend.engines.registry import Engines
from mlx_console.backend.home import Home
from mlx_console.backend.settings.schema import ModelSettings
from support.lab import add_fake, write_workload
from support.other_server import OtherServer
from support.running import until

STREAM = re.compile(r"[?&]live=1")
# Controls that a style sheet hides, though neither `hidden` nor a closed <details> says so.
HIDDEN_CONTROLS = """() => [...document.querySelectorAll("button, input, select, textarea")]
    .filter((control) => !control.closest("[hidden], [type=hidden], details:not([open])"))
    .filter((control) => !control.checkVisibility())
    .map((control) => control.outerHTML)"""


@pytest.fixture(scope="module", autouse=True)
def engines(console):
    add_fake(console.home, "fake")
    add_fake(console.home, "other")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def save(page, name="Save"):
    with page.expect_response(re.compile(r"/settings(/profile)?(\?|$)")) as answer:
        press(page, name)
    assert answer.value.status == 204


def freeze(page):
    """From the next page on, no live update arrives."""
    page.route(STREAM, lambda route: route.abort())


def leave_and_go_back(page, meanwhile=lambda: None):
    page.get_by_role("link", name="Activity").click()
    page.wait_for_url("**/conversations")
    meanwhile()
    page.go_back()


def open_section(page, group):
    page.locator("#settings summary", has_text=re.compile(f"^{group}")).click()


def shown(page):
    fields = page.locator("#settings [data-setting]:visible")
    return fields.evaluate_all("fields => fields.map(field => field.dataset.setting)")


def offered(page):
    """In sight, or in a section that can be opened."""
    fields = page.locator("#settings [data-setting]:not([hidden])")
    return set(fields.evaluate_all("fields => fields.map(field => field.dataset.setting)"))


def saved(console, model, *names):
    values = console.settings(model)["saved"]
    return tuple(values[name] for name in names)


def test_a_test_cannot_do_what_a_person_cannot(page, tmp_path):
    page.set_content("""
        <input id="hidden" type="file" hidden><input id="covered">
        <div style="position: fixed; inset: 0"></div>""")
    with pytest.raises(Error, match="not visible"):
        page.locator("#hidden").set_input_files([], timeout=1000)
    with pytest.raises(Error, match="intercepts pointer events"):
        page.locator("#covered").fill("text", timeout=2000)
    for trick in (
        lambda: page.locator("#covered").click(force=True),
        lambda: page.locator("#covered").dispatch_event("click"),
        lambda: page.locator("#covered").evaluate("control => control.click()"),
        lambda: page.set_input_files("#hidden", []),
    ):
        with pytest.raises(AssertionError, match="person"):
            trick()


@pytest.mark.parametrize("width", [390, pytest.param(1280, marks=pytest.mark.long)])
def test_no_style_hides_a_control(console, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    paths = set()
    for group in ("/conversations", "/settings"):
        page.goto(console.url + group)
        paths |= {link.get_attribute("href") for link in page.locator("nav a").all()}
    for path in [*sorted(paths), "/tune?model=text", "/settings?model=text"]:
        page.goto(console.url + path)
        assert page.evaluate(HIDDEN_CONTROLS) == [], path


def test_a_workload_is_uploaded_through_the_file_chooser(console, page, tmp_path):
    (tmp_path / "bad.csv").write_text("id;Prompt\n1;a;b")
    for path, name in (("/compare?model=text", "Compare"), ("/tune?model=text", "Tune")):
        page.goto(console.url + path)
        with page.expect_file_chooser() as chooser:
            page.get_by_label("Or a file").click()
        chooser.value.set_files(tmp_path / "bad.csv")
        press(page, name)
        expect(page.locator("#notice")).to_contain_text("bad.csv, line 2")


def test_back_does_not_bring_back_a_value_that_was_changed_elsewhere(console, page):
    page.goto(f"{console.url}/settings?model=text")
    page.get_by_label("KV bits").select_option("8")
    open_section(page, "Cache")
    page.get_by_label("SSD cache").uncheck()
    save(page)
    leave_and_go_back(page, lambda: console.set("text", kv_bits=None, ssd_cache=True))
    expect(page.get_by_label("KV bits")).to_have_value("")
    expect(page.get_by_label("SSD cache")).to_be_checked()
    page.get_by_label("Top k").fill("7")
    save(page)
    assert saved(console, "text", "kv_bits", "ssd_cache", "top_k") == (None, True, 7)


@pytest.mark.parametrize(
    ("model", "mine", "theirs"),
    [("other", "top_k", "max_concurrent"), ("", "max_queue", "stall_seconds")],
)
def test_a_page_that_is_behind_saves_only_what_was_changed(console, page, model, mine, theirs):
    console.set(model, **{mine: 30})
    freeze(page)
    page.goto(f"{console.url}/settings?model={model}")
    console.set(model, **{theirs: 200})
    for value in (31, 30):  # the second is what the page was first told
        page.locator(f"#{mine}").fill(str(value))
        save(page)
        assert saved(console, model, mine, theirs) == (value, 200)
    console.set(model, **{mine: 32})
    save(page)
    assert saved(console, model, mine) == (32,)


@pytest.mark.long
def test_an_edit_outlasts_another_tabs_save_of_the_same_field(console, page):
    other = page.context.new_page()
    for tab in (other, page):
        tab.goto(f"{console.url}/settings?model=hybrid")
    page.get_by_label("Top k").fill("11")
    page.get_by_label("KV bits").select_option("8")
    other.get_by_label("Top k").fill("22")
    other.get_by_label("KV bits").select_option("4")
    other.get_by_label("Temperature").fill("0.50")
    save(other)
    expect(page.get_by_label("Temperature")).to_have_value("0.5")
    expect(page.get_by_label("Top k")).to_have_value("11")
    expect(page.get_by_label("KV bits")).to_have_value("8")
    save(page)
    assert saved(console, "hybrid", "top_k", "kv_bits", "temperature") == (11, 8, 0.5)
    expect(other.get_by_label("Top k")).to_have_value("11")


def test_a_profiles_form_follows_it_and_saves_only_what_was_changed(console, page):
    console.set("agent", profiles={"deep": {"temperature": 0.6, "top_k": 5}})
    page.goto(f"{console.url}/settings?model=agent")
    page.get_by_text("agent:deep").click()
    form = page.locator("#profiles > details[open]")
    expect(form.get_by_label("Temperature")).to_have_value("0.6")
    console.set("agent", profiles={"deep": {"temperature": 0.7, "top_k": 5}})
    expect(form.get_by_label("Temperature")).to_have_value("0.7")

    freeze(page)
    page.reload()
    page.get_by_text("agent:deep").click()
    form.get_by_label("Top k").fill("")
    console.set("agent", profiles={"deep": {"temperature": 0.8, "top_k": 5, "thinking": "on"}})
    save(page, "Save the profile")
    assert saved(console, "agent", "profiles") == (
        {"deep": {"temperature": 0.8, "thinking": "on"}},
    )
    console.set("agent", profiles={})
    press(page, "Save the profile")
    expect(page.locator("#notice")).to_contain_text("no profile 'deep'")
    assert saved(console, "agent", "profiles") == ({},)


def test_a_half_typed_profile_outlasts_one_that_is_added_elsewhere(console, page):
    page.goto(f"{console.url}/settings?model=vision")
    page.get_by_text("New profile").click()
    page.locator("#profiles > details[open]").get_by_label("Name").fill("mine")
    console.set("vision", profiles={"theirs": {}})
    expect(page.get_by_text("vision:theirs")).to_be_visible()
    save(page, "Add the profile")
    assert saved(console, "vision", "profiles") == ({"theirs": {}, "mine": {}},)
    expect(page.locator("#profiles > details[open]")).to_have_count(0)


def test_a_restore_asks_before_it_deletes_a_profile(console, browser):
    console.set("damped", top_k=1)
    console.set("damped", top_k=2, profiles={"newer": {"top_k": 3}})
    page, asked = browser.new_page(), []
    page.on("dialog", lambda dialog: (asked.append(dialog.message), answer(dialog)))

    def answer(dialog):
        if len(asked) == 2:  # while the person reads the question
            console.set("damped", profiles={"newer": {}, "newest": {}})
        if len(asked) == 1:
            dialog.dismiss()
        else:
            dialog.accept()

    page.goto(f"{console.url}/settings?model=damped")
    press(page, "Restore")
    expect(page.locator("#notice")).to_contain_text("Nothing is saved yet.")
    until(lambda: page.wait_for_timeout(50) or asked)
    assert saved(console, "damped", "top_k") == (2,)
    press(page, "Save and delete")
    expect(page.locator("#settings").get_by_label("Top k")).to_have_value("1")
    assert [re.findall(r"new\w+", question) for question in asked] == [
        ["newer"],
        ["newer"],
        ["newer", "newest"],
    ]
    page.close()


def test_after_back_compare_runs_the_question_that_it_shows(console, page):
    page.goto(f"{console.url}/compare?model=text")
    page.get_by_label("Does speculation help here?").check()
    expect(page.locator("#variant-1-speculation")).to_have_value("lookup")
    leave_and_go_back(page)
    expect(page.get_by_label("Does speculation help here?")).to_be_checked()
    expect(page.locator("#variant-1-speculation")).to_have_value("lookup")


def test_compare_runs_the_chosen_question_before_its_variants_have_arrived(console, page, tmp_path):
    console.set("other", engine="fake")
    page.goto(f"{console.url}/compare?model=other&question=kv")
    page.get_by_label("Or a file").set_input_files(write_workload(tmp_path, "hello"))
    page.route("**/compare/form", lambda route: route.abort())
    page.get_by_label("Is this version worse").check()
    press(page, "Compare")
    page.wait_for_url("**/trials/*")
    press(page, "Cancel")
    page.goto(f"{console.url}/compare")
    expect(page.locator("#trials")).to_contain_text("fake vs other")


def test_compare_says_when_typed_variants_take_the_place_of_those_shown(console, page):
    page.goto(f"{console.url}/compare?model=text")
    note = page.get_by_text("The typed variants run")
    expect(note).to_be_hidden()
    page.get_by_text("Time, repeats and typed variants").click()
    page.get_by_label("Variants to run").fill("default\nkv_bits=4")
    page.get_by_text("Time, repeats and typed variants").click()
    expect(note).to_be_visible()


def test_filters_show_what_the_page_is_filtered_by(console, page):
    page.goto(f"{console.url}/requests")
    page.get_by_label("Status").select_option("failed")
    page.get_by_label("Flagged").check()
    press(page, "Filter")
    page.wait_for_url("**/requests?*")
    page.go_back()
    expect(page.get_by_label("Status")).to_have_value("")
    expect(page.get_by_label("Flagged")).not_to_be_checked()

    page.goto(f"{console.url}/requests?model=gone&within=90&flagged=false&until=1000000000")
    expect(page.get_by_label("Flagged")).not_to_be_checked()
    expect(page.get_by_label("Until 2001")).to_be_checked()
    press(page, "Filter")
    page.wait_for_url(re.compile("model=gone.*within=90.*until=1000000000"))


def test_a_long_error_covers_no_control(console, page, tiny, own_models):
    shutil.copytree(tiny / "text", own_models / "lacking")
    config = own_models / "lacking/config.json"
    whole = json.loads(config.read_text())
    config.write_text(json.dumps(whole | {"num_hidden_layers": 45}))
    console.api("GET", "models")
    console.operate("load", "lacking")
    assert len(console.model("lacking")["error"]) > 15_000
    page.set_viewport_size({"width": 390, "height": 700})
    for path in ("/", "/models"):
        page.goto(console.url + path)
        row = page.locator("table.cards tr", has_text="lacking")
        assert row.bounding_box()["height"] < 250

    page.goto(f"{console.url}/settings?model=lacking")
    assert page.locator("#save-bar").bounding_box()["height"] < 250
    page.get_by_label("Top k").fill("many " * 4000)
    press(page, "Save")
    expect(page.locator("#error-top_k")).to_contain_text("whole number")
    assert page.locator("#error-top_k").bounding_box()["height"] < 150

    page.get_by_text("New profile").click()
    page.locator("#profiles").get_by_label("Top k").fill("many " * 4000)
    press(page, "Add the profile")
    expect(page.get_by_role("button", name="Dismiss")).to_be_in_viewport()
    assert page.locator("#notice").bounding_box()["height"] < 200
    page.locator("#settings").get_by_label("Top k").fill("4")
    save(page)


def test_a_field_appears_with_the_value_that_gives_it_an_effect(console, page):
    console.http.post("/settings/restore", data={"model": "text", "revision": 0})
    page.goto(f"{console.url}/settings?model=text")
    first = shown(page)
    assert len(first) == 12 and {"temperature", "context_length", "kv_bits"} < set(first)
    assert not offered(page) & {"image_cache_mb", "max_image_pixels", "pooling", "machines"}
    assert len(offered(page) & {"w8a8", "cpu_float32"}) == 1

    page.get_by_label("KV bits").select_option("4")
    assert set(shown(page)) - set(first) == {"kv_scheme", "kv_group_size", "kv_start"}
    page.get_by_label("KV scheme").select_option("turboquant")
    assert "kv_key_bits" in shown(page) and "kv_group_size" not in shown(page)

    open_section(page, "Engine")
    page.get_by_label("KV starting length").fill("12")
    console.set("text", top_k=9)
    expect(page.get_by_label("Top k")).to_have_value("9")
    expect(page.get_by_label("KV starting length")).to_be_focused()
    expect(page.get_by_label("KV starting length")).to_have_value("12")
    assert {"kv_key_bits", "engine"} < set(shown(page))

    page.get_by_label("KV bits").select_option("")
    expect(page.locator("#idle-kv_scheme")).to_be_visible()
    assert "kv_key_bits" not in shown(page)
    page.locator("#engine").select_option("fake")
    assert not offered(page) & {"prefix_cache", "ssd_cache", "speculation", "rescue_loops"}
    page.locator("#engine").select_option("builtin")
    page.locator("#kind").select_option("embedding")
    assert "pooling" in shown(page) and "temperature" not in offered(page)
    page.locator("#kind").select_option("")
    save(page)
    assert console.settings("text")["saved"] == ModelSettings().model_dump() | {
        "top_k": 9, "kv_scheme": "turboquant", "kv_start": 12,
    }  # fmt: skip


def test_a_field_that_is_changed_refused_or_linked_is_in_sight(console, page):
    console.set("hybrid", min_p=0.1, weight_mode="mxfp4")
    page.goto(f"{console.url}/settings?model=hybrid#pooling")
    assert {"min_p", "weight_mode", "pooling"} < set(shown(page))
    expect(page.locator("#pooling")).to_be_in_viewport()
    expect(page.locator("#history")).to_contain_text("Min p: the model's own → 0.1")

    open_section(page, "Reply defaults")  # which closes it
    console.set("hybrid", aliases=["mine"])
    expect(page.get_by_label("Aliases")).to_be_visible()
    expect(page.get_by_label("Min p")).to_be_hidden()

    open_section(page, "Cache")
    page.get_by_label("RAM for the cache").fill("-1")
    open_section(page, "Cache")
    press(page, "Save")
    expect(page.locator("#error-hot_cache_gb")).to_contain_text("from 0 to 4,096 GB")
    expect(page.get_by_label("RAM for the cache")).to_be_focused()

    page.get_by_label("Show the settings that have no effect").check()
    assert offered(page) == ModelSettings.options.keys() - {"profiles"}


@pytest.mark.parametrize(
    "model",
    [
        "vision",
        pytest.param("text", marks=pytest.mark.long),
        pytest.param("minilm", marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_the_defaults_are_not_warned_about(console, page, model):
    defaults = {"model": model, "revision": 0, "confirmed": "true"}
    console.http.post("/settings/restore", data=defaults)
    console.do("load", model)
    assert console.settings(model)["running"]["w8a8"] in ("off", "auto")
    warnings = page.locator(":is(.differs, .caution, .problem, .warn, .bad):not(:empty)")
    page.goto(f"{console.url}/settings?model={model}")
    assert warnings.all_text_contents() == []
    expect(page.locator("#settings details[open]")).to_have_count(0)
    if model == "minilm":
        assert offered(page) - {"cpu_float32"} == {
            "engine", "kind", "pooling", "max_concurrent", "context_length", "aliases", "pinned",
            "idle_unload_minutes",
        }  # fmt: skip

    page.goto(f"{console.url}/runs/{console.model(model)['run_id']}")
    assert warnings.all_text_contents() == []
    facts = page.locator("#facts").inner_text()
    assert "Context window (tokens): the model's own" in facts
    assert ("Prefix cache: on" in facts) == (model != "minilm")
    assert not re.search(r"\b(null|None|true|false)\b", facts)
    expect(page.locator("#timings")).to_contain_text("No request has been timed")
    console.do("unload", model)


@pytest.mark.long
def test_an_adapters_path_can_be_typed_beside_those_that_were_found(console, page, own_models):
    (own_models / "found").mkdir()
    (own_models / "found/adapter_config.json").write_text("{}")
    (own_models / "found/adapters.safetensors").write_bytes(b"")
    console.api("GET", "models")
    page.goto(f"{console.url}/settings?model=agent#adapter")
    expect(page.locator("#found-adapter option")).to_have_attribute("value", "found")
    page.get_by_label("LoRA adapter").fill("/no/such/folder")
    press(page, "Save")
    expect(page.locator("#error-adapter")).to_contain_text("The adapter /no/such/folder cannot")


@pytest.mark.long
def test_an_attached_servers_model_is_offered_what_the_console_applies(console, page):
    server, engines = OtherServer(), Engines(Home(console.home).engines)
    try:
        with ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop
            pool.submit(asyncio.run, install.add_url(engines, "theirs", server.url, None)).result()
        console.chat("theirs/small")
        page.goto(f"{console.url}/settings?model=theirs/small")
        assert shown(page) == [
            "temperature", "top_p", "top_k", "max_tokens", "thinking", "context_length",
        ]  # fmt: skip
        assert not offered(page) & {"engine", "prefix_cache", "rescue_loops", "cpu_float32"}
        page.get_by_label("Top k").fill("3")
        save(page)
        assert saved(console, "theirs/small", "top_k", "prefix_cache") == (3, True)
    finally:
        engines.remove("theirs", [])
        server.stop()
