//! Changes to other programs' files, as data: each can be shown, made and undone.

#![forbid(unsafe_code)]

mod block;
mod change;

pub use self::block::{Block, take_apart, without_ours};
pub use self::change::{Action, Change, Text, Undo, diff};
