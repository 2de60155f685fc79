//! Reads what the guest's `gpu-probe` prints.

/// The minors of the node's GPUs.
pub const ALL: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
pub const NONE: [u32; 0] = [];

/// The minors that one run of `gpu-probe` opened, from text that may hold other lines too.
///
/// Panics if the probe did not finish, or met any error but the filter's `EPERM`: a way in that is
/// broken must not pass for one that is closed.
#[track_caller]
pub fn opened(text: &str) -> Vec<u32> {
    let unexpected = |line: &str| line.contains(": errno ") && !line.contains(": errno 1 ");
    assert!(!text.lines().any(unexpected), "not a refusal:\n{text}");
    let summaries: Vec<_> = text.split("opened ").skip(1).collect();
    let [summary] = summaries[..] else {
        panic!("expected one run of gpu-probe in:\n{text}");
    };
    let words = summary.lines().take(1).flat_map(str::split_whitespace);
    words
        .filter_map(|word| word.strip_prefix("/dev/nvidia")?.parse().ok())
        .collect()
}

/// The result of `gpu-probe --loop`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    pub allowed: u64,
    pub eperm: u64,
    pub other: u64,
}

impl Counts {
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let count = |key: &str| {
            text.split_whitespace()
                .find_map(|word| word.strip_prefix(key)?.parse().ok())
                .unwrap_or_else(|| panic!("no {key} in:\n{text}"))
        };
        Self {
            allowed: count("allowed="),
            eperm: count("eperm="),
            other: count("other="),
        }
    }
}
