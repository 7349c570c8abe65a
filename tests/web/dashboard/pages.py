"""A page as plain HTTP gives it."""

import html
import re
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener


class Page:
    def __init__(self, address, path):
        self._address, self._path = address, path
        try:
            response = build_opener(ProxyHandler({})).open(f"http://{address}/{path}", timeout=60)
        except HTTPError as error:
            response = error
        with response:
            self.status, self.source = response.status, response.read().decode()

    def part(self, name):
        return re.search(rf'<(\w+) id="{name}"[^>]*>(.*?)</\1>', self.source, re.DOTALL)[2]

    def text(self, name=None):
        source = self.part(name) if name else self.source
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", source)).split())

    def ids(self, name=None):
        return re.findall(r'href="snapshot\?id=(\w+)', self.part(name) if name else self.source)

    def and_the_rest(self, name=None):
        """This page, and each that its "next" link leads to."""
        yield self
        if page := self.follow("next", name):
            yield from page.and_the_rest(name)

    def follow(self, rel, name=None):
        source = self.part(name) if name else self.source
        link = re.search(f'rel="{rel}" href="([^"#]*)', source)
        return link and Page(self._address, self._path.partition("?")[0] + html.unescape(link[1]))

    def all_ids(self, name=None):
        return [found for page in self.and_the_rest(name) for found in page.ids(name)]
