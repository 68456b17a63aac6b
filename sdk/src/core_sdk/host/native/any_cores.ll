; The system chooses where a worker runs.

define internal void @settle(WORD %threads) alwaysinline { ret void }
