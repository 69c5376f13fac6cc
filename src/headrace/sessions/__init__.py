"""Stored conversations, which any process can take up. The faces, the server and the engines build on it.

ledger.py       the journal, with the queue of prompts round it
driver.py       one run after another; takeover.py goes on with what another process left
refused.py      keeps what a provider refused from failing later prompts
writer.py       all that goes into a session; view.py and narrator.py turn a run's log into its events
shown.py        what viewers have been shown, and what is still open in it; loose_ends.py ends that
recorder.py     cursors, and storing before showing; stored.py has the stored form
commands.py     what can be asked of a session; live.py obeys, and host.py finds whoever holds it
unattended.py   what can be done to a session without its agent; rewinding.py finds where to cut
undoing.py      puts files back; questions.py and spending.py read what waits and what it cost
engines.py      the way to a session that a durable workflow drives
feed.py         viewers
"""
