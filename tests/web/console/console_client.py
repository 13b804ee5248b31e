"""A console client that needs no browser. It parses pages and submits the forms in them."""

from bs4 import BeautifulSoup


class Page:
    def __init__(self, response):
        self.response = response
        self.status = response.status_code
        self.source = response.text
        self.html = BeautifulSoup(response.text, "html.parser")

    def get_text(self, selector="main"):
        """Return the text of the first element that matches `selector`, with whitespace collapsed."""
        return " ".join(self.html.select_one(selector).get_text().split())

    def get_texts(self, selector):
        return [" ".join(element.get_text().split()) for element in self.html.select(selector)]

    def find_link(self, label):
        """Return the URL of the first link whose accessible name contains `label`."""
        return next(link["href"] for link in self.html.select("a") if label in link.get("aria-label", link.get_text()))

    @property
    def button_labels(self):
        return self.get_texts("main form[method=post] button")

    @property
    def notice(self):
        return self.get_text("[role=status]")

    @property
    def delivery_ids(self):
        return [link["href"].rpartition("/")[2] for link in self.html.select("tbody th a")]


class ConsoleClient:
    def __init__(self, http, base_path="/console"):
        self.http = http
        self.base_path = base_path

    def get_page(self, path, **query):
        return self.get_url(self.base_path + path, query or None)

    def get_url(self, url, query=None):
        return Page(self.http.get(url, params=query))

    def submit_form(self, page, button_label, **values):
        """Submit the form on `page` that has this button, with `values` entered in its fields."""
        [button] = [button for button in page.html.select("button") if button.get_text().strip() == button_label]
        form = button.find_parent("form")
        assert all(form.select(f"[name={name}]") for name in values), f"the form lacks a field in {list(values)}"
        inputs = [field for field in form.select("input") if field.get("type") != "checkbox"]
        defaults = {field["name"]: field.get("value", "") for field in inputs}
        return Page(self.http.post(form["action"], data=defaults | values))

    def post_form(self, path, **fields):
        """Post arbitrary `fields`, with the session's valid CSRF token."""
        return Page(self.http.post(self.base_path + path, data={"csrf": self.fetch_csrf_token(), **fields}))

    def fetch_csrf_token(self):
        return self.get_page("/sign-in").html.select_one("[name=csrf]")["value"]

    def sign_in(self, api_key):
        return self.submit_form(self.get_page("/sign-in"), "Sign in", key=api_key)
