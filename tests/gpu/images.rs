//! Images, from a file in a request to the pages of a hand-off.

use baton_tests::groups::Device;
use baton_tests::images::check_hand_off;
use baton_tests::models::fixture;

#[tokio::test]
async fn a_prompt_with_an_image_is_handed_off() {
    for name in ["images/qwen3-vl", "images/smolvlm"] {
        check_hand_off(Device::Gpu, &fixture(name), "").await;
    }
}
