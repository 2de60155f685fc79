//! GPU lists as people type them: `0,2`, `0-3`, `GPU-7c1e`, `/dev/nvidia3`, a PCI address, `all`.

use std::collections::BTreeSet;

use super::inventory::{GpuUnit, Inventory, PciAddress};
use crate::error::{Error, Kind, Result};
use crate::text::{self, quoted};

const FORMS: &str = "name GPUs by index (0, 0,2 or 0-3), UUID (GPU-7c1e or MIG-…), \
                     /dev/nvidia3 or PCI address, or say all";
const MAX_ITEMS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuList {
    /// As it was typed.
    pub text: String,
    items: Vec<(String, Item)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Item {
    All,
    Indexes(usize, usize),
    UuidPrefix(String),
    Node(String),
    Pci(PciAddress),
}

impl GpuList {
    /// Checks the form alone. `none` is the list of no GPUs.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim().to_owned();
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self {
                text,
                items: Vec::new(),
            });
        }
        let words: Vec<&str> = text
            .split([',', ' ', '\t'])
            .filter(|word| !word.is_empty())
            .collect();
        if words.is_empty() {
            return Err(Error::invalid("the GPU list is empty").fix(FORMS));
        }
        if words.len() > MAX_ITEMS {
            return Err(Error::new(
                Kind::LimitExceeded,
                format!("the GPU list has more than {MAX_ITEMS} items"),
            ));
        }
        let mut items = Vec::new();
        for word in words {
            items.push((word.to_owned(), Item::parse(word)?));
        }
        Ok(Self { text, items })
    }

    /// Whether it names certain GPUs, unlike `all` and `none`.
    pub fn is_specific(&self) -> bool {
        !self.items.is_empty() && self.items.iter().all(|(_, item)| *item != Item::All)
    }

    /// The units named, in the order given. Every item must name something.
    pub fn resolve(&self, inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        let mut units = Vec::new();
        for (word, item) in &self.items {
            units.extend(item.resolve(word, inventory)?);
        }
        Ok(distinct(units))
    }

    /// The units of those items that name something now.
    pub fn resolve_present(&self, inventory: &Inventory) -> Vec<GpuUnit> {
        let mut units = Vec::new();
        for (word, item) in &self.items {
            units.extend(item.resolve(word, inventory).unwrap_or_default());
        }
        distinct(units)
    }
}

/// Keeps the first mention of each unit.
fn distinct(mut units: Vec<GpuUnit>) -> Vec<GpuUnit> {
    let mut seen = BTreeSet::new();
    units.retain(|unit| seen.insert(*unit));
    units
}

/// Takes digits only, where `str::parse` would also take a `+`.
fn number(digits: &str) -> Option<usize> {
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    digits.parse().ok()
}

fn no_such_gpu(word: &str, inventory: &Inventory) -> Error {
    const SEE: &str = "`gpu-gate status --wide` lists";
    let fix = match inventory.gpus.len() {
        0 => "no GPU was found at all; is the driver loaded?".to_owned(),
        1 => format!("this host has only GPU 0; {SEE} its names"),
        count => format!("this host has GPUs 0 to {}; {SEE} their names", count - 1),
    };
    Error::new(
        Kind::UnknownGpu,
        format!("there is no GPU {}", quoted(word)),
    )
    .fix(fix)
}

impl Item {
    fn parse(word: &str) -> Result<Self> {
        let lower = word.to_ascii_lowercase();
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        if let (Some(first), Some(last)) = (number(first), number(last)) {
            if first > last {
                let message = format!("the GPU range {} runs backwards", quoted(word));
                return Err(Error::invalid(message).fix(format!("write {last}-{first}")));
            }
            Ok(Self::Indexes(first, last))
        } else if lower == "all" {
            Ok(Self::All)
        } else if lower.len() > 4 && (lower.starts_with("gpu-") || lower.starts_with("mig-")) {
            Ok(Self::UuidPrefix(lower))
        } else if word.starts_with("/dev/") {
            Ok(Self::Node(word.to_owned()))
        } else if let Some(pci) = PciAddress::parse(word) {
            Ok(Self::Pci(pci))
        } else {
            Err(Error::invalid(format!("{} is not a GPU's name", quoted(word))).fix(FORMS))
        }
    }

    fn resolve(&self, word: &str, inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        let count = inventory.gpus.len();
        let whole = inventory.whole_gpus();
        let found: Vec<GpuUnit> = match self {
            Self::All => whole.collect(),
            Self::Indexes(_, last) if *last >= count => Vec::new(),
            Self::Indexes(first, last) => whole
                .filter(|unit| (*first..=*last).contains(&unit.gpu.0))
                .collect(),
            Self::Node(node) => whole
                .filter(|&unit| inventory.gpu(unit).node() == *node)
                .collect(),
            Self::Pci(pci) => whole
                .filter(|&unit| inventory.gpu(unit).pci == *pci)
                .collect(),
            Self::UuidPrefix(prefix) => {
                let matches = |uuid: String| uuid.to_ascii_lowercase().starts_with(prefix);
                inventory
                    .units()
                    .filter(|&unit| inventory.uuid(unit).is_some_and(matches))
                    .collect()
            }
        };
        if found.is_empty() {
            return Err(no_such_gpu(word, inventory));
        }
        if matches!(self, Self::UuidPrefix(_)) && found.len() > 1 {
            let message = format!(
                "{} is ambiguous: it starts the UUIDs of {}",
                quoted(word),
                text::gpus(&found)
            );
            return Err(Error::new(Kind::UnknownGpu, message).fix("give more of the UUID"));
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::inventory;

    fn minors(text: &str) -> Result<Vec<u32>> {
        let inventory = inventory();
        let units = GpuList::parse(text)?.resolve(&inventory)?;
        Ok(units
            .into_iter()
            .map(|unit| inventory.gpu(unit).device.minor)
            .collect())
    }

    #[test]
    fn every_form_names_the_right_minors() {
        let forms: [(&str, &[u32]); 12] = [
            ("0", &[2]),
            ("0,2", &[2, 0]),
            (" 0, 2,0 ", &[2, 0]),
            ("1-3", &[3, 0, 1]),
            ("/dev/nvidia0", &[0]),
            ("all", &[2, 3, 0, 1]),
            ("ALL", &[2, 3, 0, 1]),
            ("none", &[]),
            ("gpu-7C1E0", &[2]),
            ("0000:3b:00.0", &[2]),
            ("00000000:3B:00.0", &[2]),
            ("MIG-b", &[1]),
        ];
        for (text, expected) in forms {
            assert_eq!(minors(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_wrong_list_is_refused_with_its_cause() {
        for (text, cause) in [
            ("4", "no GPU \"4\""),
            ("2-4", "no GPU \"2-4\""),
            ("3-1", "backwards"),
            (" ,", "empty"),
            ("GPU-7c1e", "ambiguous"),
            ("/dev/nvidiactl", "no GPU"),
            ("-1", "not a GPU's name"),
            ("0,none", "not a GPU's name"),
        ] {
            let message = minors(text).unwrap_err().message;
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    #[test]
    fn a_host_with_one_gpu_is_not_said_to_have_several() {
        let mut inventory = inventory();
        inventory.gpus.truncate(1);
        let fix = no_such_gpu("1", &inventory).fix.unwrap();
        assert!(fix.starts_with("this host has only GPU 0;"), "{fix}");
    }
}
