import random

from ipc.admission.window import Window, private_cells


def test_a_window_never_lets_a_minute_exceed_its_limit_and_refuses_only_a_full_one():
    chooser = random.Random(0)
    cells = private_cells()
    window = Window(cells)
    admitted = []
    now = 0.0
    for _ in range(3000):
        now += chooser.choice([0.01, 0.3, 2, 2, 70 * (chooser.random() < 0.05)])
        if chooser.random() < 0.02:
            window = Window(cells)  # as a successor does
        amount = chooser.randint(1, 9)
        if window.wait(amount, 100, now):
            assert sum(used for at, used in admitted[-200:] if at > now - 61) + amount > 100
        else:
            window.add(amount, now)
            admitted.append((now, amount))
            assert sum(used for at, used in admitted[-200:] if at > now - 60) <= 100


def test_nothing_is_given_back_to_a_later_minute():
    window = Window(private_cells())
    window.add(5, 10)
    window.add(5, 74)
    window.give_back(5, 10)
    assert window.wait(1, 5, 74) == 60
