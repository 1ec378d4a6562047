//! The tutti command: launch ranks and benchmark collectives.
