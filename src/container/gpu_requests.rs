//! How a container asks Docker for GPUs.

use serde_json::{Value, json};

/// Its value is the count that was asked for.
pub const WIDENED_LABEL: &str = "org.gpugate.requested-gpus";
const CDI_PREFIX: &str = "nvidia.com/gpu=";
const ALL: i64 = -1;
/// No host has more.
const MOST_GPUS: u64 = 256;

/// Docker takes a key in any letter case.
fn key_in(object: &Value, name: &str) -> String {
    let mut keys = object.as_object().into_iter().flat_map(|map| map.keys());
    let key = keys.find(|key| key.eq_ignore_ascii_case(name));
    key.map_or(name, String::as_str).to_owned()
}

fn list<'a>(object: &'a Value, name: &str) -> &'a [Value] {
    object[key_in(object, name)]
        .as_array()
        .map_or(&[], Vec::as_slice)
}

fn is_for_gpus(request: &Value) -> bool {
    let sets = list(request, "Capabilities").iter();
    let mut capabilities = sets.filter_map(Value::as_array).flatten();
    request[key_in(request, "Driver")] == "nvidia" || capabilities.any(|name| name == "gpu")
}

/// The GPUs that a container names: none if any will do, and `None` if it asks for no GPU.
pub fn wanted(host_config: &Value) -> Option<Vec<String>> {
    let mut wanted: Option<Vec<String>> = None;
    for request in list(host_config, "DeviceRequests") {
        let ids = list(request, "DeviceIDs").iter().filter_map(Value::as_str);
        let names: Vec<&str> = if is_for_gpus(request) {
            ids.collect()
        } else {
            ids.filter_map(|id| id.strip_prefix(CDI_PREFIX)).collect()
        };
        if !names.is_empty() || (is_for_gpus(request) && request["Count"] != 0) {
            let names = names.into_iter().map(str::to_owned);
            // A count that was not widened means the host's first GPUs.
            let count = request["Count"].as_u64().unwrap_or(0).min(MOST_GPUS);
            let first = (0..count).map(|index| index.to_string());
            wanted.get_or_insert_default().extend(names.chain(first));
        }
    }
    wanted
}

/// To Docker, a count of N means the host's first N GPUs, which are rarely the caller's. So this
/// has it offer them all, and the filter chooses. `None` if the body needs no change.
pub fn widen(create_body: &[u8]) -> Option<Vec<u8>> {
    let mut body: Value = serde_json::from_slice(create_body).ok()?;
    let host_config = body.get_mut(key_in(&body, "HostConfig"))?;
    let requests = host_config.get_mut(key_in(host_config, "DeviceRequests"))?;
    let mut asked = None;
    for request in requests.as_array_mut()? {
        let key = key_in(request, "Count");
        if is_for_gpus(request) && request[&key].as_i64() > Some(0) {
            asked = Some(std::mem::replace(&mut request[&key], ALL.into()));
        }
    }
    let asked = asked?.to_string();
    let key = key_in(&body, "Labels");
    match &mut body[key] {
        Value::Object(labels) => _ = labels.insert(WIDENED_LABEL.to_owned(), asked.into()),
        none @ Value::Null => *none = json!({ WIDENED_LABEL: asked }),
        _ => return None,
    }
    serde_json::to_vec(&body).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn widened(body: Value) -> Option<Value> {
        let body = widen(body.to_string().as_bytes())?;
        Some(serde_json::from_slice(&body).unwrap())
    }

    #[test]
    fn a_count_of_gpus_becomes_all_in_any_letter_case_and_the_rest_stays() {
        let body = |count: i64, labels: Value| {
            let request = json!({"count": count, "capabilities": [["gpu"]]});
            let host_config = json!({"deviceRequests": [request], "Memory": i64::MAX});
            json!({"hostconfig": host_config, "labels": labels, "Unknown": ["é"]})
        };
        assert_eq!(
            widened(body(2, json!({"a": "b"}))),
            Some(body(ALL, json!({"a": "b", WIDENED_LABEL: "2"})))
        );
        assert_eq!(
            widened(body(1, Value::Null)),
            Some(body(ALL, json!({WIDENED_LABEL: "1"})))
        );
        for unchanged in [
            body(ALL, Value::Null),
            body(0, Value::Null),
            body(1, json!("no map")),
            json!({"HostConfig": {"DeviceRequests": [{"Count": 1, "Capabilities": [["tpu"]]}]}}),
            json!({"HostConfig": {"DeviceRequests": [7, null]}}),
            json!({"HostConfig": null}),
            json!([]),
        ] {
            assert_eq!(widened(unchanged), None);
        }
    }

    #[test]
    fn gpus_are_asked_for_by_count_by_name_or_through_cdi() {
        let gpu = json!([["gpu"]]);
        for (request, expected) in [
            (json!({"Count": -1, "Capabilities": gpu}), Some(vec![])),
            (json!({"Count": 0, "Capabilities": gpu}), None),
            (
                json!({"Count": 2, "Capabilities": gpu}),
                Some(vec!["0".to_owned(), "1".to_owned()]),
            ),
            (
                json!({"Count": 0, "Driver": "nvidia", "DeviceIDs": ["1"]}),
                Some(vec!["1".to_owned()]),
            ),
            (
                json!({"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all", "a.org/nic=0"]}),
                Some(vec!["all".to_owned()]),
            ),
            (json!({"Driver": "cdi", "DeviceIDs": ["a.org/nic=0"]}), None),
        ] {
            assert_eq!(wanted(&json!({"DeviceRequests": [request]})), expected);
        }
        assert_eq!(wanted(&json!({"DeviceRequests": null})), None);
    }
}
