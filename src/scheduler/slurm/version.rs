//! Slurm's version, and what differs between versions.

use std::fmt::{self, Display};

use crate::error::{Error, Result};
use crate::text::quoted;

/// Year, month and patch level, as in `24.11.5`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// Takes `24.11.5`, `slurm-wlm 24.11.5` or `25.05.0-0rc1`.
    pub fn parse(printed: &str) -> Result<Self> {
        let word = printed.split_whitespace().last().unwrap_or_default();
        let numbers: Vec<u32> = word
            .split(['.', '-'])
            .map_while(|number| number.parse().ok())
            .collect();
        match numbers[..] {
            [year, month, patch, ..] => Ok(Self(year, month, patch)),
            _ => Err(Error::failed(format!(
                "cannot read Slurm's version from {}",
                quoted(printed)
            ))),
        }
    }

    /// Earlier Prologs get the numbers of device files, or none.
    pub fn tells_the_prolog_its_gpus(self) -> bool {
        self >= Self(21, 8, 5)
    }

    pub fn knows_cgroup_v2(self) -> bool {
        self >= Self(22, 5, 0)
    }

    /// Whether slurmd starts itself afresh when it is reconfigured.
    pub fn restarts_itself(self) -> bool {
        self >= Self(23, 11, 0)
    }

    /// Whether a Prolog or Epilog line adds to those before it, and does not replace them.
    pub fn takes_several_prologs(self) -> bool {
        self >= Self(24, 5, 0)
    }
}

impl Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_version_is_read() {
        let forms = [
            "21.08.5",
            "slurm-wlm 21.08.5\n",
            "slurm 21.08.5-0rc1",
            "21.08.5-2",
        ];
        assert_eq!(
            forms.map(|printed| Version::parse(printed).unwrap().to_string()),
            ["21.08.5"; 4]
        );
        assert!(Version::parse("slurm").is_err());
    }
}
