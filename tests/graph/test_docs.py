import re

from docs import generate_ops


def test_the_page_of_ops_is_current():
    assert generate_ops.PAGE.read_text() == generate_ops.page(), "run python docs/generate_ops.py"


def test_the_examples_run():
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", generate_ops.PAGE.with_name("graphs.md").read_text(), re.S):
        exec(example, scope)
    assert scope["y"].dims == (8, 16, 32, 32)
