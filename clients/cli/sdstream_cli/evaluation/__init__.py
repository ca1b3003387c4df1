"""The backtest behind `sdstream evaluate`."""
