"""`depends_on=` in place of a version, between hosts."""

import numpy as np
from waiting import eventually


def test_hosts_share_answers_only_for_equal_weights(fleet):
    def predict_on_a_new_host(weights):
        @fleet.host().memoize(depends_on=[weights])
        def predict(x):
            return float(x * weights.sum())

        return predict(2), predict.cache_info().hits

    assert predict_on_a_new_host(np.ones(3)) == (6, 0)
    eventually(fleet.names)
    assert predict_on_a_new_host(np.ones(3)) == (6, 1)
    assert predict_on_a_new_host(np.zeros(3)) == (0, 0)
