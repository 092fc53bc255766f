"""Testing keepwarm's assumptions on a real upstream.

Each module of `experiments` plans some trials and judges their answers. `examination` sends them in order, `findings`
says which assumptions hold, and `overrides` turns that into settings. `recording` keeps a run in a file, and
`replaying` compares that file with the emulator.
"""
