"""A pytest plugin: `-p sample --part 1/4` runs the second of every four tests."""


def pytest_addoption(parser):
    parser.addoption("--part")


def pytest_collection_modifyitems(config, items):
    part, parts = map(int, config.getoption("--part").split("/"))
    items[:] = items[part::parts]
