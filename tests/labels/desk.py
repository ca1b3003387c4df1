"""One model's events on a real database, without a daemon around them."""

import sqlite3

import numpy as np

from sdstream.inputs.batches import Table, read_batch
from sdstream.protocol import codec
from sdstream.protocol.policy import Policy
from sdstream_daemon import migrations
from sdstream_daemon.labels import events, order, report, upkeep
from sdstream_daemon.labels.ledger import opened
from sdstream_daemon.storage.entries import Learn
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.transaction import Transaction


class Desk:
    """Has the few methods of a client that schedules need. Time is the rows' column "time".

    Without an estimator, every row is served `proba` over the classes 0 and 1.
    """

    def __init__(self, estimator=None, proba=(0.93, 0.07), **policy):
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        migrations.upgrade(self.db)
        self.estimator, self.proba, self.position = estimator, proba, 0
        self.record = Record(1, "m", "sd", {}, Policy(**policy))
        self.record.claim([*(() if estimator else range(len(proba))), policy.get("default_label")])
        self.learned = []  # the examples, in the order in which they were logged

    def transact(self, work, *args):
        """Do some work, and then every step that it leaves."""
        result, more = None, True
        while more:
            tx = Transaction(self.db, self.record, self.position)
            with opened(tx) as ledger:
                result = work(ledger, *args) if work else (order.advance(ledger), result)[1]
                is_due = ledger.clock.now >= ledger.state.due and self.record.pause is None
                work, more = None, ledger.state.busy or is_due
            self.position = tx.position
            for _, entry, _ in tx.logged:
                if isinstance(entry, Learn):
                    self.learned.append(entry.examples)
                    if self.estimator:
                        self.estimator.learn_examples(entry.examples)
        return result

    def learn_many(self, X, y):
        self.estimator.learn_many(X, y)
        self.record.claim(self.estimator.classes)

    def predict_batch(self, X, ids):
        batch = read_batch(X)
        rows = [batch.row(i) for i in range(len(batch))] if isinstance(batch, Table) else batch
        classes, votes, is_informed = list(range(len(self.proba))), None, bool(self.proba)
        proba = np.tile(np.array(self.proba, float), (len(rows), 1))
        if self.estimator:
            proba, votes, _ = self.estimator.answer_batch(batch, votes=True)
            classes = self.estimator.classes
            is_informed = self.estimator.rows_learned >= events.INFORMED_ROWS and len(classes) > 1
        stamps = np.array([row["time"] for row in rows])
        head = list(map(str, ids)), list(map(codec.encode, rows)), classes, proba
        self.transact(events.remember, events.Events(*head, is_informed, stamps, votes))
        return classes, proba

    def label_many(self, ids, y):
        def label(ledger, labels):
            receipts = events.label(ledger, labels)
            order.advance(ledger)
            return [receipt.code for receipt in receipts]

        labels = [(str(n), y, 1.0) for n, y in zip(ids, np.array(y, object).tolist(), strict=True)]
        return self.transact(label, labels)

    def label(self, event, y):
        return self.label_many([event], [y])[0]

    def release(self):
        total = 0
        while n_rows := self.transact(order.release):
            total += n_rows
        return total

    def rewind(self, undone):
        upkeep.rewind(Transaction(self.db, self.record, self.position), undone)
        self.record.undone = undone
        self.transact(order.advance)

    def stats(self):
        return report.report(self.record)
