"""Made-up card orders, with fraud that shows only against a card's or a shop's own history."""

import datetime as dt
import random
from collections.abc import Iterator
from typing import Any

FIRST_DAY = dt.datetime(2026, 1, 1)
CARDS, SHOPS = 1_500, 400
ORDERS_PER_DAY = 1_500
THEFTS_PER_DAY = 3  # a thief soon spends several times the card's usual amount, more than once
BREACH_DAYS = 28  # every third day a shop is breached, and for this long most of its orders are bad
STRAY_FRAUD = 0.000_5  # which nothing gives away


def make_orders(days: int, seed: int = 1) -> Iterator[list[dict[str, Any]]]:
    """Each day's orders, in order of time: `id`, `time`, `card`, `shop`, `amount` and `fraud`."""
    rng = random.Random(seed)
    usual = [rng.lognormvariate(3.6, 1.0) for _ in range(CARDS)]
    breached_until: dict[int, int] = {}
    n_orders = 0
    for day in range(days):
        if day % 3 == 0:
            breached_until[rng.randrange(SHOPS)] = day + BREACH_DAYS
        drawn = []
        for _ in range(ORDERS_PER_DAY):
            card, shop = rng.randrange(CARDS), rng.randrange(SHOPS)
            risk = 0.8 if day < breached_until.get(shop, 0) else STRAY_FRAUD
            amount = usual[card] * rng.lognormvariate(0, 0.4)
            drawn.append((rng.uniform(0, 24), card, shop, amount, rng.random() < risk))
        for card in rng.sample(range(CARDS), THEFTS_PER_DAY):
            hour = rng.uniform(0, 21)
            for _ in range(rng.randint(3, 8)):
                amount = usual[card] * rng.lognormvariate(1.6, 0.4)
                drawn.append((hour + rng.uniform(0, 3), card, rng.randrange(SHOPS), amount, True))
        yield [
            {
                "id": f"order-{number}",
                "time": FIRST_DAY + dt.timedelta(days=day, seconds=int(hour * 3_600)),
                "card": f"card-{card}",
                "shop": f"shop-{shop}",
                "amount": round(amount, 2),
                "fraud": fraud,
            }
            for number, (hour, card, shop, amount, fraud) in enumerate(sorted(drawn), n_orders)
        ]
        n_orders += len(drawn)
