from zoo.kernels.options import cpu_options


def test_an_option_that_xla_has_dropped_is_left_out():
    assert cpu_options(xla_no_such_option=True, xla_backend_optimization_level=1) == {
        "xla_backend_optimization_level": 1
    }
