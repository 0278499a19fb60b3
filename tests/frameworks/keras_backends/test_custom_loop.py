"""A loop of the user's own over a Keras model, on the backend that KERAS_BACKEND names."""

from tfx_flock import Replicas


def test_a_loop_through_a_kill_gives_the_stock_result(step):
    (stock := step.stock()).train("keras_anywhere", own_loop=True)
    step.train("keras_anywhere", Replicas(checkpoint_interval=0), own_loop=True, faults={"3": "kill"})
    assert step.result() == stock.result()
    assert [each["epoch"] for each in step.noted("epoch")] == [0, 1, 2, 3, 3, 4]
