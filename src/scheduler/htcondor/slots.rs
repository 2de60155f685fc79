//! The startd's own slot ads. The copies in a job's directory and environment are the job's to
//! edit.

use std::fs;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::site::Site;
use crate::error::{Cannot, Error, Result};
use crate::policy::inventory::{GpuUnit, Inventory};
use crate::policy::select::GpuList;

#[derive(Deserialize)]
pub struct Slot(Map<String, Value>);

/// Asks the startd itself, since the collector's ads lag behind.
pub fn ask(site: &Site) -> Result<Vec<Slot>> {
    let file = site.required("STARTD_ADDRESS_FILE")?;
    let start_it =
        |error: Error| error.fix("see whether the startd runs: `systemctl status condor`");
    let address = fs::read_to_string(&file)
        .cannot(|| format!("read {file}"))
        .map_err(start_it)?;
    let query = site.tool("condor_status").args([
        "-direct",
        address.lines().next().unwrap_or_default(),
        "-json",
    ]);
    // It lists the network interfaces, which the sandbox forbids.
    let printed = query
        .timeout(Duration::from_secs(60))
        .unconfined()
        .run()
        .map_err(start_it)?;
    let slots: Vec<Slot> = serde_json::from_str(&printed)
        .cannot(|| "read the startd's slots")
        .map_err(start_it)?;
    if slots.is_empty() {
        Err(start_it(Error::failed("the startd lists no slot")))
    } else {
        Ok(slots)
    }
}

/// Whether a cgroup's name has the form that HTCondor gives a slot's, like `…_slot1_2@gpu01`.
pub fn is_slot_cgroup(name: &str) -> bool {
    let is_systemd_unit = name.ends_with(".service") || name.ends_with(".scope");
    let Some((slot, _host)) = name.split_once('@') else {
        return false;
    };
    !is_systemd_unit && slot.contains('_') && slot.ends_with(|c: char| c.is_ascii_digit())
}

/// Looks an attribute up in any letter case, as HTCondor does.
fn attribute<'a>(ad: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    ad.iter()
        .find(|(key, _)| key.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

fn number_in(id: &str) -> Option<&str> {
    id.strip_prefix("CUDA").or_else(|| id.strip_prefix("OCL"))
}

impl Slot {
    fn text(&self, name: &str) -> Option<&str> {
        attribute(&self.0, name)?.as_str()
    }

    pub fn name(&self) -> &str {
        self.text("Name").unwrap_or_default()
    }

    pub fn job_id(&self) -> Option<&str> {
        self.text("JobId")
            .filter(|id| id.len() <= 24 && id.chars().all(|c| c.is_ascii_digit() || c == '.'))
    }

    /// Whether HTCondor would give this name to a cgroup of this slot's job. A partitionable slot
    /// lists the GPUs of all its children, and runs no job.
    pub fn is_named_by(&self, cgroup: &str) -> bool {
        let before = cgroup
            .strip_suffix(".slice")
            .unwrap_or(cgroup)
            .strip_suffix(self.name());
        !self.name().is_empty()
            && before.is_some_and(|before| before.ends_with('_'))
            && self.text("SlotType") != Some("Partitionable")
    }

    pub fn has_docker(&self) -> bool {
        attribute(&self.0, "HasDocker") == Some(&Value::Bool(true))
    }

    fn ids(&self) -> impl Iterator<Item = &str> {
        self.text("AssignedGPUs")
            .unwrap_or_default()
            .split([',', ' '])
            .filter(|id| !id.is_empty())
    }

    /// The host-wide numbers that HTCondor puts in a job's variables, if its ids are like `CUDA3`.
    pub fn numbers(&self) -> Option<Vec<usize>> {
        self.ids().map(|id| number_in(id)?.parse().ok()).collect()
    }

    pub fn units(&self, inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        let names: Vec<String> = self.ids().map(|id| self.gpu_name(id)).collect();
        if names.is_empty() {
            return Ok(Vec::new());
        }
        GpuList::parse(&names.join(","))
            .and_then(|list| list.resolve(inventory))
            .map_err(|error| {
                error
                    .context(format!("AssignedGPUs of {}", self.name()))
                    .fix(
                        "compare `condor_gpu_discovery` with `gpu-gate status --wide`, and \
                         restart HTCondor",
                    )
            })
    }

    /// What a GPU list calls one of HTCondor's ids. The number in `CUDA3` is CUDA's, which follows
    /// the PCI order only where the GPUs are alike, so what discovery published comes first.
    fn gpu_name(&self, id: &str) -> String {
        let Some(number) = number_in(id) else {
            return id.to_owned();
        };
        let property = |name: &str| {
            let nested = attribute(&self.0, &format!("GPUs_{id}"))
                .and_then(|ad| attribute(ad.as_object()?, name));
            nested
                .and_then(Value::as_str)
                .or_else(|| self.text(&format!("{id}{name}")))
        };
        match property("DeviceUuid") {
            Some(uuid) if uuid.starts_with("GPU-") || uuid.starts_with("MIG-") => uuid.to_owned(),
            Some(uuid) => format!("GPU-{uuid}"),
            None => property("DevicePciBusId").unwrap_or(number).to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::policy::fixtures::inventory;

    fn slot(ad: Value) -> Slot {
        serde_json::from_value(ad).unwrap()
    }

    fn gpus(ad: Value) -> String {
        slot(ad)
            .units(&inventory())
            .map_or_else(|error| error.message, crate::text::list)
    }

    #[test]
    fn every_form_of_id_names_its_gpu_once() {
        let uuid = inventory().gpus[2].name();
        assert_eq!(
            gpus(json!({ "AssignedGPUs": format!("{uuid},{}, CUDA1", &uuid[..12]) })),
            "2, 1"
        );
        assert_eq!(gpus(json!({ "Name": "slot1_1@a" })), "none");
        assert!(gpus(json!({ "AssignedGPUs": "GPU-ffffffff" })).contains("there is no GPU"));
    }

    #[test]
    fn a_published_uuid_comes_before_cudas_number() {
        let uuid = &inventory().gpus[2].name()[4..];
        assert_eq!(
            gpus(json!({ "AssignedGPUs": "CUDA0", "GPUs_CUDA0": { "DeviceUuid": uuid } })),
            "2"
        );
        assert_eq!(
            gpus(json!({ "assignedgpus": "CUDA0", "CUDA0DeviceUuid": uuid })),
            "2"
        );
    }

    #[test]
    fn a_cgroup_names_one_slot_in_either_layout() {
        let dynamic = slot(json!({ "Name": "slot1_1@a", "SlotType": "Dynamic" }));
        assert!(
            dynamic.is_named_by("condor_var_execute_slot1_1@a")
                && dynamic.is_named_by("_execute_slot1_1@a.slice")
        );
        assert!(
            !dynamic.is_named_by("_execute_slot1_11@a")
                && !dynamic.is_named_by("_execute_myslot1_1@a")
        );
        assert!(
            !slot(json!({ "Name": "slot1@a", "SlotType": "Partitionable" }))
                .is_named_by("_execute_slot1@a")
        );
    }

    proptest::proptest! {
        #![proptest_config(crate::policy::fixtures::seeded())]

        #[test]
        fn no_ad_makes_the_parser_panic(
            text in r"(CUDA|OCL|GPU-|MIG-|[0-9]{1,20}|[_@, ]|\.slice|.){0,8}",
        ) {
            let ad = slot(json!({
                "Name": text, "JobId": text, "AssignedGPUs": text, "CUDA0DeviceUuid": text
            }));
            assert!(!ad.is_named_by(&text) && ad.job_id().is_none_or(str::is_ascii));
            assert!(ad.units(&inventory()).ok().is_none_or(|units| units.len() <= 6));
        }
    }
}
