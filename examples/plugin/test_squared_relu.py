from squared_relu import RUNNING_PEAK, SQUARED_RELU

from kernel_loader.testing import conformance_test

test_squared_relu = conformance_test(SQUARED_RELU)
test_running_peak = conformance_test(RUNNING_PEAK)
