"""A server's HTTP port, as a scraper or a browser reaches it."""

from http.client import HTTPConnection, HTTPSConnection

from prometheus_client.parser import text_string_to_metric_families


def get(server, path, *, tls=None, **headers):
    """The response, with its body as `text`."""
    address = server.http_address
    connection = HTTPSConnection(address, context=tls) if tls else HTTPConnection(address)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def metric(server, name, **labels):
    """The sum of the samples that have these labels."""
    values = [
        sample.value
        for family in text_string_to_metric_families(get(server, "/metrics").text)
        for sample in family.samples
        if sample.name == f"snapreg_{name}" and labels.items() <= sample.labels.items()
    ]
    assert values, f"there is no {name} with {labels}"
    return sum(values)
